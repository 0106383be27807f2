"""SUMMA on two ranks of one core each, against one process on the same two cores.

Run as a script, this file is one of those processes: it makes a product each time that it is asked to.
"""

import contextlib
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from measuring import Figure, checked, normal

import xetile as xt
from xetile.cli.bench import Reference

_PAUSE = 0.2


def _serve(product: Callable[[], object], asked: Callable[[], bool], says: bool, greeting: str) -> None:
    if says:
        print(greeting, flush=True)
    while asked():
        start = time.perf_counter()
        result = product()
        if says:
            print(time.perf_counter() - start, flush=True)
        del result


def _alone(size: int) -> None:
    a, b = normal(size, size), normal(2, size, size)[1]
    left, right = xt.asarray(a), xt.asarray(b)
    product = checked(lambda: xt.gemm(left, right), a, b)
    _serve(product, lambda: bool(sys.stdin.readline().strip()), True, f"{left.sycl_device.max_compute_units}")


def _rank(size: int) -> None:
    from xetile import distributed as xd
    from xetile.distributed.team import team_of

    team = team_of(None)
    a, b = (None, None) if team.rank else (normal(size, size), normal(2, size, size)[1])
    left, right = xd.scatter(a), xd.scatter(b)
    before = team.received
    result = xd.matmul(left, right)
    moved = sum(team.exchange(team.received - before))
    if (whole := result.gather()) is not None and (fault := Reference(a, b).fault(whole)):
        raise RuntimeError(f"a wrong result: {fault}")
    cores = sum(team.exchange(left.local.sycl_device.max_compute_units))

    def asked() -> bool:
        return team.exchange(team.rank == 0 and bool(sys.stdin.readline().strip()))[0]

    _serve(lambda: xd.matmul(left, right), asked, team.rank == 0, f"{cores} {moved} {left.grid[0]} {left.grid[1]}")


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


def _seconds(process: subprocess.Popen) -> float:
    time.sleep(_PAUSE)
    print("go", file=process.stdin, flush=True)
    return _answer(process)[0]


def ranks(size: int = 4096, rounds: int = 5) -> Iterator[Figure]:
    name = f"two ranks of one core over one process of two, at {size}³"
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    cores = sorted(os.sched_getaffinity(0))[:2]
    if mpiexec is None or importlib.util.find_spec("mpi4py") is None or len(cores) < 2:
        yield Figure(name, None, "x")
        return
    # The CPU device has as many compute units as its process has cores.
    rank = sys.executable, "-m", "mpi4py", __file__, "rank", size
    first, second = (("-n", 1, "taskset", "-c", core, *rank) for core in cores)
    with (
        _started("taskset", "-c", f"{cores[0]},{cores[1]}", sys.executable, __file__, "alone", size) as alone,
        _started(mpiexec, *first, ":", *second) as pair,
    ):
        (alone_cores,), (pair_cores, moved, p, q) = _answer(alone), _answer(pair)
        laps = [(_seconds(alone), _seconds(pair)) for _ in range(rounds)]
    fair = alone_cores == pair_cores == 2  # not so where the default device is a GPU
    yield Figure(name, statistics.median(one / two for one, two in laps) if fair else None, "x", 0.8)
    yield Figure("those two ranks", 2e-9 * size**3 / statistics.median(two for _, two in laps), "GFLOP/s")
    yield Figure("bytes that they move, over SUMMA's formula", moved / (4 * size**2 * (p + q - 2)), "x", 1, 1)


if __name__ == "__main__":
    {"alone": _alone, "rank": _rank}[sys.argv[1]](int(sys.argv[2]))
