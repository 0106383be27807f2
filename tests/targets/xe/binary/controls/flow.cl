kernel void collatz(global int *out) {
    int n = get_global_id(0) + 1, steps = 0;
    for (; n != 1 && steps < 40; steps++) {
        if (n % 2) {
            n = 3 * n + 1;
            continue;
        }
        n /= 2;
    }
    out[get_global_id(0)] = steps;
}

__attribute__((noinline)) int fetched_if_odd(int n, global int *table) { return n % 2 ? table[n] : -n; }

kernel void calls(global int *table, global int *out) {
    int i = get_global_id(0);
    out[i] = i % 3 ? fetched_if_odd(i, table) : 0;
}

int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

kernel void recursion(global int *out) { out[get_global_id(0)] = fibonacci(get_global_id(0) % 7); }

// It has more live values than the registers hold.
__attribute__((intel_reqd_sub_group_size(16)))
kernel void spills(global uint *x, int trips) {
    uint v[140];
    _Pragma("unroll") for (int j = 0; j < 140; j++) v[j] = x[j * 32 + get_global_id(0)];
    for (int trip = 0; trip < trips; trip++)
        _Pragma("unroll") for (int j = 0; j < 140; j++) v[j] = 3 * v[j] + v[(j + 1) % 140];
    _Pragma("unroll") for (int j = 0; j < 140; j++) x[j * 32 + get_global_id(0)] = v[j];
}

kernel void private_array(global int *places, global int *out, int length) {
    int i = get_global_id(0), table[400];
    for (int j = 0; j < length; j++) table[j] = i * j;
    out[i] = table[places[i]];
}
