"""How contenders are timed on the card. A time is the median of turns that alternate."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import xetile as xt
from xetile.runtime.cuda.libraries import torch_device

Call = Callable[..., Any]
TURNS, TURN_SECONDS = 7, 0.01
HEAD_START = 1_000_000  # cycles for each call that the card waits, so that it never waits for the host later
ROTATED_BYTES = 200 << 20  # four times the cache


def normal(*shape: int, dtype: Any = torch.bfloat16) -> torch.Tensor:
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, device="cuda")
    return torch.randn(shape, dtype=dtype if dtype.itemsize > 1 else torch.bfloat16, device="cuda").to(dtype)


def is_near(result: torch.Tensor, exact: torch.Tensor, tolerance: float = 0.01) -> bool:
    return bool((result - exact).abs().max() <= tolerance * exact.abs().max())


def cold(call: Call) -> Callable[[], float]:
    """By events around each call, after the cache was overwritten."""
    device = torch_device(0)
    call()
    count = max(1, min(10, int(TURN_SECONDS / device.seconds(call))))

    def seconds() -> float:
        torch.cuda._sleep(HEAD_START * count)
        return device.seconds(call, count)

    return seconds


def rotating(count: int) -> Callable[[Call], Callable[[], float]]:
    """By events around a graph of calls `call(0)`, `call(1)` and on, whose operands together outgrow the cache.

    It is for calls so short that the events' own time, and the cache's writing back, would be much of it.
    """

    def timer(call: Call) -> Callable[[], float]:
        def calls() -> None:
            for turn in range(total):
                call(turn % count)

        total = count * max(1, 20 // count)
        if not len(replay := xt.record(calls)):  # the peer's
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                calls()
            replay = graph.replay

        def seconds() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for step in replay, start.record, replay, end.record, end.synchronize:
                step()
            return start.elapsed_time(end) / 1000 / total

        return seconds

    return timer


def on_host(count: int) -> Callable[[Call], Callable[[], float]]:
    """By the clock, with no wait for the card but the call's own."""

    def seconds(call: Call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    return lambda call: lambda: seconds(call)


@dataclass
class Race:
    ours: Call
    peers: dict[str, Call]
    is_right: Callable[[Any], bool]
    operations: float = 0
    timer: Callable[[Call], Callable[[], float]] = cold

    def run(self) -> tuple[float, tuple[float, str]]:
        """Our time, and the fastest peer's with its name."""
        timers = [self.timer(call) for call in (self.ours, *self.peers.values())]
        turns = [[timer() for timer in timers[:: (-1) ** turn]][:: (-1) ** turn] for turn in range(TURNS)]
        ours, *theirs = map(statistics.median, zip(*turns, strict=True))
        return ours, min(zip(theirs, self.peers, strict=True))

    def note(self, seconds: float) -> str:
        return f"{self.operations / seconds / 1e12:.0f} TFLOP/s" if self.operations else ""


Cases = dict[str, Callable[[], Race | None]]  # each makes its operands when it is called
