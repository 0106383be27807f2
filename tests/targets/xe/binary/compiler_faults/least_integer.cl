// Intel's graphics compiler 2.40.14 (ocloc 26.27) gets this wrong for x = -128, on every GPU.
//
//   ocloc compile -file least_integer.cl -device pvc
//
// abs gives the uchar 128, which is -128 as a char. The compiler folds abs into the conversion to float as a source
// modifier, as in `mov r14:f (abs)r24:w`, which gives +128.
kernel void magnitudes(global char *x, global float *out) {
    int i = get_global_id(0);
    out[i] = as_char(abs(x[i]));
}
