// Each kernel writes row r of its result at out[r * get_global_size(0) + i].
#define ROW(r) out[(r) * get_global_size(0) + get_global_id(0)]

#define INTEGERS(T)                                                    \
    kernel void of_##T(global T *x, global T *y, global T *out) {      \
        T a = x[get_global_id(0)], b = y[get_global_id(0)];            \
        ROW(0) = a * b + (a ^ ~b) - (a & b | 5);                       \
        ROW(1) = a / b;                                                \
        ROW(2) = a % b;                                                \
        ROW(3) = mul_hi(a, b);                                         \
        ROW(4) = a >> (b & 7);                                         \
        ROW(5) = rotate(a, (T)3);                                      \
        ROW(6) = popcount(a) + clz(b);                                 \
        ROW(7) = add_sat(a, b);                                        \
        ROW(8) = max(a, b) - min(a, (T)9);                             \
    }
INTEGERS(char)
INTEGERS(ushort)
INTEGERS(int)
INTEGERS(uint)
INTEGERS(long)
INTEGERS(ulong)

#define FLOATS(T)                                                      \
    kernel void of_##T(global T *x, global T *y, global T *out) {      \
        T a = x[get_global_id(0)], b = y[get_global_id(0)];            \
        ROW(0) = a / b;                                                \
        ROW(1) = sqrt(a);                                              \
        ROW(2) = fmax(a, b);                                           \
        ROW(3) = floor(a);                                             \
        ROW(4) = convert_int_sat(a);                                   \
    }                                                                  \
    kernel void fma_of_##T(global T *x, global T *y, global T *out) {  \
        T a = x[get_global_id(0)], b = y[get_global_id(0)];            \
        ROW(0) = fma(a, b, -ROW(0));                                   \
        ROW(1) = fma(a, b, ROW(1));                                    \
    }                                                                  \
    kernel void library_of_##T(global T *x, global T *out) {           \
        T a = x[get_global_id(0)];                                     \
        ROW(0) = sin(a * 0x1p40f);                                     \
        ROW(1) = exp(a);                                               \
        ROW(2) = log(a);                                               \
        ROW(3) = pow(a, a);                                            \
        ROW(4) = erf(a);                                               \
    }
FLOATS(float)
#ifdef cl_khr_fp64
FLOATS(double)
#endif

kernel void rounded(global int *x, global float *out) {
    int a = x[get_global_id(0)];
    ROW(0) = convert_float_rte(a);
    ROW(1) = convert_float_rtp(a);
    ROW(2) = convert_float_rtn(a);
    ROW(3) = convert_float_rtz(a);
}
