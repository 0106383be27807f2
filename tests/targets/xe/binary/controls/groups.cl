#define LANES __attribute__((intel_reqd_sub_group_size(16)))

kernel void ids(global int *out) {
    int place = get_global_id(0) + get_global_size(0) * (get_global_id(1) + get_global_size(1) * get_global_id(2));
    out[place] = get_local_id(0) + 10 * get_local_id(1) + 100 * get_local_id(2) + 1000 * get_group_id(2);
}

LANES kernel void reversed(global int *x, local int *room) {
    room[get_local_id(0)] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[get_global_id(0)] = room[get_local_size(0) - 1 - get_local_id(0)];
}

LANES kernel void across_lanes(global int *x, global int *out) {
    int i = get_global_id(0), a = x[i];
    out[3 * i] = sub_group_scan_inclusive_add(a);
    out[3 * i + 1] = sub_group_reduce_max(a);
    out[3 * i + 2] = intel_sub_group_shuffle(a, a & 15);
}

kernel void histogram(global int *x, global int *out) {
    local int counts[8];
    int me = get_local_id(0), a = x[get_global_id(0)];
    if (me < 8) counts[me] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_inc(&counts[a & 7]);
    atomic_min(&out[8], a);
    for (int seen = 0, old; (old = atomic_cmpxchg(&out[9], seen, seen + 3)) != seen;) seen = old;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (me < 8) atomic_add(&out[me], counts[me]);
}

// The first sub-group waits for a flag, which the sub-group `setter` sets.
LANES kernel void spins(volatile global int *flag, int setter) {
    if (get_sub_group_id() == 0)
        while (atomic_or(flag, 0) == 0) {}
    if (get_sub_group_id() == setter) atomic_xchg(flag, 1);
}

// The other kernels have mistakes.
LANES kernel void overwrites_early(global int *x) {
    volatile local int room[32];
    int me = get_local_id(0);
    room[me] = x[me];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[me] = room[31 - me];
    room[me] = -1;
}

LANES kernel void both_write(global int *x) {
    local int room[16];
    room[get_sub_group_local_id()] = x[get_local_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[get_local_id(0)] = room[3];
}

LANES kernel void parts_at_barrier(global int *x) {
    if (get_sub_group_id() == 0) barrier(CLK_GLOBAL_MEM_FENCE);
    x[get_local_id(0)] = 1;
}
