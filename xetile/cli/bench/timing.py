"""The timing protocol."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping

Call = Callable[[], object]
Clock = Callable[[], float]  # It makes a call, and gives its seconds.

PAUSE = 0.2  # A library's threads spin for a while after its last call, and would slow the next library.
LONG = 0.5  # Against a call of so many seconds, warming up counts for nothing.


def timed(call: Call) -> float:
    """Seconds for one call, with the release of its result left out."""
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    del result
    return seconds


def take_turn(
    clock: Clock, pause: float, burst: float = 0.08, long: float = LONG, calls: range = range(1, 200)
) -> float:
    """The median seconds of one turn.

    A turn is a pause, one call that counts only if it takes over `long` seconds, and then calls until they add up to
    `burst` seconds. Their number stays between the two ends of `calls`.
    """
    time.sleep(pause)
    first = clock()
    samples = [first if first > long else clock()]
    while len(samples) < calls.start or (sum(samples) < burst and len(samples) < calls.stop):
        samples.append(clock())
    return statistics.median(samples)


def race(
    contenders: Mapping[str, Call],
    repeats: int = 3,
    *,
    pause: float = PAUSE,
    burst: float = 0.08,
    long: float = math.inf,
    timer: Callable[[Call], float] = timed,
) -> dict[str, float]:
    """Each contender's median seconds for a call. A call must wait for its own work, unless `timer` does.

    The contenders take turns, `repeats` times over. The result is the median of the turns' medians, so that a fast
    turn, which fits more calls, weighs no more than a slow one.
    """
    if repeats < 1:
        raise ValueError(f"repeats: {repeats} leaves nothing to time; use 1 or more")
    clocks = {name: functools.partial(timer, call) for name, call in contenders.items()}
    turns = [{name: take_turn(clock, pause, burst, long) for name, clock in clocks.items()} for _ in range(repeats)]
    return {name: statistics.median(turn[name] for turn in turns) for name in clocks}
