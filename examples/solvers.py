"""Two ordinary dpnp programs, timed with and without `xetile.patch_dpnp()`: `python examples/solvers.py [SIZE]`."""

import contextlib
import sys
import time
from collections.abc import Callable

import dpnp
import numpy as np

import xetile


def lanczos(matrix: dpnp.ndarray, start: dpnp.ndarray, steps: int = 60) -> float:
    """The largest eigenvalue of a Hermitian matrix, with full reorthogonalisation."""
    basis = dpnp.zeros((steps + 1, len(start)), dtype=matrix.dtype)
    basis[0] = start / dpnp.sqrt(dpnp.vdot(start, start).real)
    diagonal, below = [], []
    for step in range(steps):
        known, vector = basis[: step + 1], matrix @ basis[step]
        overlaps = dpnp.vecdot(known, vector)
        vector -= overlaps @ known
        length = dpnp.sqrt(dpnp.vdot(vector, vector).real)
        basis[step + 1] = vector / length
        diagonal.append(float(overlaps[-1].real))
        below.append(float(length))
    return float(np.linalg.eigvalsh(np.diag(diagonal) + np.diag(below[:-1], -1))[-1])


def k_means(points: dpnp.ndarray, centres: dpnp.ndarray, steps: int = 10) -> float:
    """The mean squared distance from a point to its centre, by Lloyd's algorithm."""
    numbers = dpnp.arange(len(centres))
    for _ in range(steps):
        nearest = dpnp.argmax(points @ centres.T - dpnp.einsum("ij,ij->i", centres, centres) / 2, axis=1)
        members = (nearest[:, None] == numbers).astype(points.dtype)
        centres = members.T @ points / dpnp.maximum(dpnp.einsum("ij->j", members), 1)[:, None]
    offsets = points - centres[nearest]
    return float(dpnp.mean(dpnp.einsum("ij,ij->i", offsets, offsets)))


def compare(name: str, program: Callable[[], float]) -> None:
    """Each way takes its best of three runs, since the first compiles kernels."""
    results, seconds = {}, {"dpnp": np.inf, "patched": np.inf}
    for way in [*seconds] * 3:
        with xetile.patch_dpnp() if way == "patched" else contextlib.nullcontext():
            start = time.perf_counter()
            results[way] = program()
            seconds[way] = min(seconds[way], time.perf_counter() - start)
    np.testing.assert_allclose(results["patched"], results["dpnp"], rtol=1e-3)
    times = ", ".join(f"{way} {1000 * x:.0f} ms" for way, x in seconds.items())
    print(f"{name} gives {results['patched']:.4g}: {times}, {seconds['dpnp'] / seconds['patched']:.1f} times as fast")


def main(size: int) -> None:
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((size, 2 * size), "f4").view("c8")
    matrix, start = dpnp.asarray(noise + noise.conj().T), dpnp.asarray(noise[0])
    points = dpnp.asarray(rng.standard_normal((25 * size, 128), "f4"))
    print(f"On {points.sycl_device.name.strip()}:")
    compare(f"Lanczos on {size} x {size} complex64", lambda: lanczos(matrix, start))
    compare(f"k-means on {len(points)} x 128 float32", lambda: k_means(points, points[:32]))


if __name__ == "__main__":
    text, *others = sys.argv[1:] or ["2000"]
    if others or not text.isdecimal() or int(text) < 100:
        sys.exit(f"{__doc__} SIZE is 100 or more.")
    main(int(text))
