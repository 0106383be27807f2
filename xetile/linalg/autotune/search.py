"""The autotuner's search: which candidates it proposes, and how it times them against one another."""

import math
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from xetile.core import Launcher, Operands
from xetile.linalg.autotune.trials import Trials
from xetile.linalg.planning import schedule as planning
from xetile.linalg.planning.schedule import Schedule
from xetile.tuning import store
from xetile.tuning.keys import normalize

Tune = dict[str, Any]
_FEWEST, _MOST = 5, 15  # pairs of timings: before a candidate may win, and while it seems to
_MARGIN = 1.02  # a candidate must win by this much
_SAMPLE, _MOST_CALLS = 0.004, 32  # a timing lasts about this many seconds, if so many calls can fill them
_SCRATCH_BYTES = 64 << 20
_DISPATCH = ("dispatch_policy", "global_kslicing_ratio", "local_kslicing_ratio")


def _varied(ranked: list[Tune]) -> list[Tune]:
    """The cost model's best few, some from further down, and its best for each way of dispatching."""
    ways = {tuple(tune[key] for key in _DISPATCH): tune for tune in reversed(ranked)}
    return [*ranked[:3], *sorted(ways.values(), key=ranked.index)[:4], *ranked[4:5], *ranked[7:8], *ranked[12:13]]


def _cautious(ratios: list[float]) -> float:
    """A value that the true median exceeds only by a chance of a few in a hundred, whatever the noise."""
    count = len(ratios)
    return sorted(ratios)[min(count, math.ceil(count / 2 + math.sqrt(count))) - 1]


class Search:
    """Every candidate is timed in turns with one yardstick, and stored as that ratio times the yardstick's time."""

    def __init__(self, untuned: Schedule, tune: Tune, data: Operands, budget: float) -> None:
        self.untuned, self.problem, self.machine = untuned, untuned.problem, untuned.machine
        self.tune, self.data, self.deadline = tune, data, time.monotonic() + budget
        self.place = self.machine.identity, planning.tuning_key(self.problem, self.machine)
        self.known = store.timings(*self.place)
        self.trials: Trials | None = None
        self.yardstick: tuple[Launcher, float] | None = None  # with its stored time
        self.call_seconds = self.check_seconds = 0.0  # the yardstick's call; the longest build and check

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def is_new(self, tune: Tune) -> bool:
        return all(timing.tune != tune for timing in self.known)

    def usable(self, tune: Tune) -> Iterator[tuple[Schedule, float]]:
        """The stored candidates that honour `tune`, with their times, the fastest first."""
        for stored, seconds in store.ranked(*self.place):
            if seconds is not None and (found := planning.recalled(self.problem, stored, tune, self.machine)):
                yield found, seconds

    def _modest(self, tune: Tune) -> Iterator[Schedule]:
        """The schedule, unless it is refused or needs much scratch memory."""
        with suppress(ValueError):
            found = planning.modelled(self.problem, normalize(tune), self.machine)
            if (
                found.launch
                and self.untuned.launch
                and found.launch.scratch <= max(_SCRATCH_BYTES, self.untuned.launch.scratch)
            ):
                yield found

    def proposals(self) -> Iterator[Schedule]:
        """The cost model's, and then the neighbours of the best so far, until the best stays the same."""
        for tune in filter(self.is_new, _varied(planning.choices(self.problem, self.tune, self.machine))):
            yield from self._modest(tune)
        seen = []
        while (best := next(self.usable(self.tune), (None,))[0]) and best.tune and best.tune not in seen:
            seen.append(best.tune)
            for change in self.machine.target.neighbours(best.tune):
                keys = best.tune | change
                if change.keys() & {"sg_tile_shape", "local_kslicing_ratio"}:
                    del keys["wg_tile_shape"]
                yield from (found for found in self._modest(keys | self.tune) if found.launch != best.launch)

    def _keep(self, candidate: Schedule, seconds: float | None) -> None:
        self.known.append(timing := store.Timing(candidate.tune, seconds))
        store.record(*self.place, [timing])

    def _checked(self, candidate: Schedule, trials: Trials) -> Launcher | None:
        assert candidate.launch is not None
        start = time.monotonic()
        try:
            fault = trials.fault(launcher := self.data.device.prepare(candidate.launch))
        except (MemoryError, OSError):  # no fault of the candidate's, so not to be held against it
            raise
        except Exception as error:  # a driver may refuse at the build, at the kernel's creation or at the launch
            fault = f"{type(error).__name__}: {error}"
        self.check_seconds = max(self.check_seconds, time.monotonic() - start)
        if fault is None:
            return launcher
        self._keep(candidate, None)
        message = f"autotune dropped {candidate.tune} for {self.place[1]}: {fault}; please report this as a bug"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None

    def _adopt(self, candidate: Schedule, seconds: float | None, trials: Trials) -> None:
        """Makes a candidate the yardstick, if its answer is right."""
        if launcher := self._checked(candidate, trials):
            samples = [trials.seconds(launcher)]
            while len(samples) < _FEWEST and self.left() > _MOST * samples[0]:
                samples.append(trials.seconds(launcher))
            self.call_seconds = statistics.median(samples)
            self.yardstick = launcher, seconds or self.call_seconds
            if not seconds:
                self._keep(candidate, self.call_seconds)

    def _race(self, launcher: Launcher, to_beat: float, trials: Trials) -> float | None:
        """A candidate's time over the yardstick's; None if the budget ended before that was clear."""
        assert self.yardstick is not None
        calls = min(_MOST_CALLS, math.ceil(_SAMPLE / self.call_seconds))
        ratios: list[float] = []
        while len(ratios) < _MOST and self.left() > calls * self.call_seconds * (1 + max(ratios, default=1)):
            order = -1 if len(ratios) % 2 else 1
            ours, theirs = [trials.seconds(x, calls) for x in (launcher, self.yardstick[0])[::order]][::order]
            ratios.append(_MARGIN * ours / theirs)
            hopeless = len(ratios) >= 2 and min(ratios) > 2 * to_beat
            if hopeless or (len(ratios) >= _FEWEST and sorted(ratios)[len(ratios) // 3] > to_beat):
                return statistics.median(ratios)
        return _cautious(ratios) if len(ratios) >= _FEWEST else None

    def attempt(self, candidate: Schedule) -> bool:
        """Checks, times and stores a new candidate. False once the budget has no room for one."""
        if self.trials is None:
            store.record(*self.place, [])  # a file that cannot be written is reported before any timing
            self.trials = Trials(self.problem, self.data.values, self.data.device)
            stored = sorted(self.usable({}), key=lambda pair: pair[0].tune != self.untuned.tune)
            for earlier, seconds in stored:
                if self.yardstick is None and self.left() > 0:
                    self._adopt(earlier, seconds, self.trials)
        if self.left() < self.check_seconds + 2 * _FEWEST * self.call_seconds:
            return False
        if self.yardstick is None:
            self._adopt(candidate, None, self.trials)
        elif launcher := self._checked(candidate, self.trials):
            unit = self.yardstick[1]
            to_beat = next((seconds / unit for _, seconds in self.usable(self.tune)), math.inf)
            if (ratio := self._race(launcher, to_beat, self.trials)) is None:
                return False
            self._keep(candidate, ratio * unit)
        return True
