// Intel's graphics compiler 2.40.14 (ocloc 26.27) gets this index wrong for the GPUs before Max.
//
//   ocloc compile -file widened_sum.cl -device dg2
//
// MemOpt::optimizeGEP64 turns zext(x) + zext(y) into zext(x + y), so the sum wraps at 256.
kernel void look_up(global int *table, global uchar *x, global uchar *y, global int *out) {
    int i = get_global_id(0);
    out[i] = table[(ulong)x[i] + (ulong)y[i]];
}
