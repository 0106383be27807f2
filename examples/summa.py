"""A product by SUMMA, and then a tensor-parallel MLP. Run it as `mpiexec -n 4 python examples/summa.py`."""

import numpy as np
from mpi4py import MPI

import xetile as xt
from xetile import distributed as xd
from xetile import epilogue as ep

ROWS, COLUMNS = (-1, 1), (1, -1)
comm = MPI.COMM_WORLD


def normal(*shape: int) -> np.ndarray | None:
    """On rank 0 alone."""
    return np.random.default_rng(shape).standard_normal(shape, dtype="f4") if comm.rank == 0 else None


def report(name: str, result: xd.Matrix, got: np.ndarray, expected: np.ndarray) -> None:
    error = np.abs(got - expected).max() / np.abs(expected).max()
    print(f"{name}: {result}, relative error {error:.1e}")
    assert error < 1e-5


def summa() -> None:
    a, b = normal(301, 403), normal(403, 290)
    product = xd.matmul(xd.scatter(a, comm), xd.scatter(b, comm))
    if (got := product.gather()) is not None:
        report("SUMMA", product, got, a.astype("f8") @ b)


def mlp() -> None:
    """`x + relu(x @ up + bias) @ down`. The tokens are split before and after, and the hidden features in between."""
    x, up, down = normal(200, 96), normal(96, 384), normal(384, 96)
    bias = np.linspace(-1, 1, 384, dtype="f4")  # every rank has all of it
    tokens = xd.scatter(x, comm, grid=ROWS)
    chain = [ep.bias(xt.asarray(bias, sycl_queue=xd.local_queue(comm))), ep.relu()]
    hidden = xd.all_gather_matmul(tokens, xd.scatter(up, comm, grid=COLUMNS), epilogue=chain)
    y = xd.matmul_reduce_scatter(hidden, xd.scatter(down, comm, grid=ROWS), c=tokens)
    if (got := y.gather()) is not None:
        report("MLP", y, got, x + np.maximum(x.astype("f8") @ up + bias, 0) @ down)


if __name__ == "__main__":
    summa()
    mlp()
