"""Products on two MPI ranks of one core each, beside one process on the same two cores: `python bench/ranks.py [SIZE]`.

Given a role and a size, this file is one of those processes: it makes a product each time that it is asked to.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import xetile as xt
from xetile.cli.bench import Case, Reference, operands, race
from xetile.cli.bench.timing import LONG

GRIDS = {"matmul": (None, None), "all_gather_matmul": ((2, 1), (1, 2)), "matmul_reduce_scatter": ((1, 2), (2, 1))}


def _factors(size: int) -> tuple[np.ndarray, np.ndarray]:
    return operands(Case("square", size, size, size), np.dtype("f4"))


def _serve(product: Callable[[], object], asked: Callable[[], bool], says: bool, greeting: str) -> None:
    if says:
        print(greeting, flush=True)
    while asked():
        product()
        if says:
            print(0, flush=True)


def _alone(size: int) -> None:
    left, right = map(xt.asarray, _factors(size))
    queue = left.sycl_queue
    greeting = f"{left.sycl_device.max_compute_units}"
    _serve(lambda: (xt.gemm(left, right), queue.wait()), lambda: bool(sys.stdin.readline().strip()), True, greeting)


def _rank(name: str, size: int) -> None:
    from xetile import distributed as xd
    from xetile.distributed.team import team_of

    team, multiply = team_of(None), getattr(xd, name)
    a, b = (None, None) if team.rank else _factors(size)
    left, right = (xd.scatter(x, grid=grid) for x, grid in zip((a, b), GRIDS[name], strict=True))
    before = team.received
    result = multiply(left, right)
    moved = sum(team.exchange(team.received - before))
    if (whole := result.gather()) is not None and (fault := Reference(a, b).fault(whole)):
        raise RuntimeError(f"a wrong result: {fault}")
    cores = sum(team.exchange(left.local.sycl_device.max_compute_units))

    def asked() -> bool:
        return team.exchange(team.rank == 0 and bool(sys.stdin.readline().strip()))[0]

    _serve(lambda: multiply(left, right), asked, team.rank == 0, f"{cores} {moved}")


@contextlib.contextmanager
def _started(*command: object) -> Iterator[subprocess.Popen]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as process:
        try:
            yield process
            process.communicate("\n", timeout=60)
        finally:
            process.terminate()


def _answer(process: subprocess.Popen) -> list[float]:
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"{process.args[0]} ended early, with status {process.wait()}")
    return [float(word) for word in line.split()]


def _product(process: subprocess.Popen) -> None:
    print("go", file=process.stdin, flush=True)
    _answer(process)


def main(size: int = 4096) -> None:
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    cores = sorted(os.sched_getaffinity(0))[:2]
    if mpiexec is None or importlib.util.find_spec("mpi4py") is None or len(cores) < 2:
        sys.exit("This needs mpiexec, mpi4py and two cores.")
    # The CPU device has as many compute units as its process has cores.
    alone_command = "taskset", "-c", f"{cores[0]},{cores[1]}", sys.executable, __file__, "alone", size
    for name in GRIDS:
        rank = sys.executable, "-m", "mpi4py", __file__, name, size
        first, second = (("-n", 1, "taskset", "-c", core, *rank) for core in cores)
        with _started(*alone_command) as alone, _started(mpiexec, *first, ":", *second) as pair:
            (alone_cores,), (pair_cores, moved) = _answer(alone), _answer(pair)
            if not alone_cores == pair_cores == 2:
                sys.exit("The default device must be the CPU.")
            seconds = race({"alone": lambda: _product(alone), "pair": lambda: _product(pair)}, 5, long=LONG)
        print(
            f"{name} at {size}³: two ranks of one core reach {seconds['alone'] / seconds['pair']:.0%} of one process, "
            f"at {2e-9 * size**3 / seconds['pair']:.0f} GFLOP/s, and move {moved / (4 * size**2):g} matrices"
        )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        main(*map(int, sys.argv[1:]))
    elif sys.argv[1] == "alone":
        _alone(int(sys.argv[2]))
    else:
        _rank(sys.argv[1], int(sys.argv[2]))
