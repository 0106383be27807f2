"""Views whose axes have labels, and their regrouping by label."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from xetile.core import View
from xetile.layout.expressions import Sum, axes
from xetile.layout.maps import digits

Mode = Hashable


class Digit(NamedTuple):
    """A mode, or a part of one: `length` values, `scale` apart."""

    mode: Mode
    length: int
    scale: int = 1


class Labelled(NamedTuple):
    view: View
    modes: tuple[Mode, ...]

    @property
    def extents(self) -> dict[Mode, int]:
        return dict(zip(self.modes, self.view.shape, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.extents.values())

    def stride(self, mode: Mode) -> int:
        """A repeated mode walks the diagonal, and one that is left out is broadcast."""
        return sum(stride for own, stride in zip(self.modes, self.view.strides, strict=True) if own == mode)

    def by_speed(self, modes: Iterable[Mode] | None = None) -> list[Mode]:
        """The fastest first, and those along which it does not move last."""
        chosen = (mode for mode, extent in self.extents.items() if extent > 1) if modes is None else modes
        return sorted(chosen, key=lambda mode: abs(self.stride(mode)) or math.inf)

    def grouped(self, groups: Sequence[Sequence[Digit]], extents: dict[Mode, int]) -> View:
        """With an axis for each group of digits, slowest first. What lies beyond a mode's extent is invalid."""
        lengths = [math.prod(digit.length for digit in group) for group in groups]
        index: dict[Mode, Any] = dict.fromkeys(self.modes, Sum())
        for x, group in zip(axes(lengths), groups, strict=True):
            for digit, value in zip(group, digits(x, [digit.length for digit in group]), strict=True):
                index[digit.mode] = index.get(digit.mode, Sum()) + value * digit.scale
        checks = [(x, extents[mode]) for mode, x in index.items()]
        return self.view.through(self.view.map.through(lengths, [index[mode] for mode in self.modes], checks))

    def over(self, modes: Sequence[Mode], extents: dict[Mode, int]) -> View:
        """With an axis for each of these modes."""
        return _over(self, tuple(modes), tuple(extents.items()))


@functools.lru_cache(maxsize=256)
def _over(x: Labelled, modes: tuple[Mode, ...], items: tuple[tuple[Mode, int], ...]) -> View:
    extents = dict(items)
    return x.grouped([[Digit(mode, extents[mode])] for mode in modes], extents)


def extents_of(*tensors: Labelled) -> dict[Mode, int]:
    return {mode: extent for x in tensors for mode, extent in x.extents.items()}
