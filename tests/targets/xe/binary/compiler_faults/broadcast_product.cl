// Intel's graphics compiler 2.40.14 (ocloc 26.27) gets this product wrong.
//
//   ocloc compile -file broadcast_product.cl -device dg2 -options -DLANES=8
//   ocloc compile -file broadcast_product.cl -device mtl -options -DLANES=16
//
// Each lane should add a[3] * b[i]. The low words of the products are copied with the broadcast's offset of three
// elements, as in `mov r42.0<1>:ud r44.3<1;1,0>:ud`, because EmitPass::EmitMulPair does not push its `madw`.
//
//   ocloc compile -file broadcast_product.cl -device pvc -options -DLANES=32
//
// There, and on bmg, the upper 16 lanes take their low word from a[16], as in `mul (16|M16) acc0 r34.0<0;1,0>`.
__attribute__((intel_reqd_sub_group_size(LANES)))
kernel void product(global long *a, global long *b, global long *out) {
    int i = get_global_id(0);
    out[i] += sub_group_broadcast(a[i], 3) * b[i];
}
