// Intel's graphics compiler 2.40.14 (ocloc 26.27) gets this wrong.
//
//   ocloc compile -file broadcast_byte.cl -device pvc
//
// It reads the low byte of a broadcast word in place, but from lane 0, as in `mov r38.0<1>:d r36.0<0;1,0>:b`.
__attribute__((intel_reqd_sub_group_size(16)))
kernel void scaled(global int *a, global int *b, global int *out) {
    int i = get_global_id(0);
    out[i] = (char)sub_group_broadcast(a[i], 1) * b[i];
}
