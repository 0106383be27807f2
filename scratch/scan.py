import itertools
import multiprocessing as mp
import sys

sys.path[:0] = [".", "bench/card"]
import functools

import torch
from racing import *

import xetile as xt
from xetile.targets.cuda.attention import boxed

L = boxed.launch


def cases():
    for m, (n, k) in itertools.product((1, 16), ((4096, 4096), (14336, 4096), (4096, 14336), (65536, 4096))):
        for w, warps, r in itertools.product((32, 64), (4, 8, 16), (1, 2, 4)):
            if w * warps <= 512 and r * warps * 128 <= k and (n < 60000 or r == 1):
                yield ("q", m, n, k, w, warps, r)
    for d, c, g, t in itertools.product((64, 128), (0, 1), (2, 3), (0, 1)):
        if g == 2 or d == 64:
            yield ("fa", d, c, g, t)
    for s in 4096, 8192:
        for b in (128, 128), (256, 128), (128, 192), (256, 192):
            yield ("f8", s, *b)


@functools.lru_cache(1)
def W(n, k, c):
    w = normal(n, k).T
    return [xt.quantize(w) for _ in range(c)]


def make(c, warm=False):
    if c[0] == "q":
        _, m, n, k, w, warps, r = c
        a = normal(m, k)
        ws = W(n, k, 1 if warm else -(-(300 << 20) // (n * k)))
        t = {
            "wg_tile_shape": (8 if m <= 8 else 16, w),
            "local_kslicing_ratio": warps,
            "global_kslicing_ratio": r,
            "dispatch_policy": "kslicing",
        }
        return (lambda at=0: xt.gemm(a, ws[at], tune=t)), rotating(len(ws))
    if c[0] == "fa":
        _, d, ca, g, t = c
        q = normal(4, 2048 // d, 4096, d)
        k = normal(*q.shape)
        boxed.launch = lambda call: L(call, g, bool(t))
        return (lambda: xt.nn.attention(q, k, k, causal=bool(ca))), cold
    a = normal(c[1], c[1], dtype=torch.float8_e4m3fn)
    b = normal(c[1], c[1], dtype=torch.float8_e4m3fn)
    return (lambda: xt.gemm(a, b.T, tune={"wg_tile_shape": c[2:]})), cold


def warm(c):
    try:
        make(c, True)[0]()
        torch.cuda.synchronize()
    except Exception:
        pass


if __name__ == "__main__":
    cs = [c for c in cases() if c[0] in sys.argv[1:]]
    with mp.get_context("spawn").Pool(14) as p:
        p.map(warm, [c for c in cs if c[0] != "q" or c[2:4] == (4096, 14336)], 1)
    for c in cs:
        try:
            f, t = make(c)
            t = t(f)
            print(*c, "%.1f" % (sorted(t() for _ in range(3))[1] * 1e6), flush=True)
        except Exception as e:
            print(*c, "ERR", repr(e)[:200])
