// The names and the layouts are those of cl_intel_subgroup_2d_block_io and
// cl_intel_subgroup_matrix_multiply_accumulate.
#ifdef cl_intel_subgroup_2d_block_io
#define LANES __attribute__((intel_reqd_sub_group_size(16)))
#define SURFACE global char *base, int skip, int width, int height, int pitch, int x, int y

// Row i of `out` gets each lane's value i.
#define READ(name, T, count)                                                           \
    LANES kernel void name(SURFACE, global T *out) {                                   \
        T v[count];                                                                    \
        intel_sub_group_2d_block_##name(base + skip, width, height, pitch, (int2)(x, y), v); \
        for (int i = 0; i < count; i++) out[16 * i + get_local_id(0)] = v[i];          \
    }
READ(read_16b_8r16x2c, ushort, 16)
READ(read_32b_4r8x1c, uint, 2)
READ(read_transform_8b_32r16x2c, uint, 16)
READ(read_transpose_32b_16r8x1c, uint, 8)

LANES kernel void write_16b_4r16x1c(SURFACE) {
    ushort v[4];
    for (int i = 0; i < 4; i++) v[i] = 100 * i + get_local_id(0);
    intel_sub_group_2d_block_write_16b_4r16x1c(base + skip, width, height, pitch, (int2)(x, y), v);
}

// A is 8 by 32 bytes, and B is 32 by 16 with four rows in a word.
LANES kernel void product(global short *a, global int *b, global int *c) {
    short8 left = as_short8(intel_sub_group_block_read_us8((global ushort *)a));
#else
__attribute__((intel_reqd_sub_group_size(8))) kernel void product(global int *a, global int *b, global int *c) {
    int8 left = as_int8(intel_sub_group_block_read8((global uint *)a));
#endif
    int8 right = as_int8(intel_sub_group_block_read8((global uint *)b));
    int8 sums = as_int8(intel_sub_group_block_read8((global uint *)c));
    intel_sub_group_block_write8((global uint *)c, as_uint8(intel_sub_group_i8_i8_matrix_mad_k32(left, right, sums)));
}
