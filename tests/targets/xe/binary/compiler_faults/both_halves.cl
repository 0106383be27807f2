// Intel's graphics compiler 2.40.14 (ocloc 26.27) gets this wrong for Xe3P.
//
//   ocloc compile -file both_halves.cl -device cri
//
// It adds 1 to the low half of the product before the instructions that compute both halves.
__attribute__((intel_reqd_sub_group_size(16)))
kernel void product(global long *a, global long *b, global long *out) {
    int i = get_global_id(0);
    long x = a[i], y = b[i];
    out[i] = x * y + 1;
    out[16 + i] = mul_hi(x, y);
}
