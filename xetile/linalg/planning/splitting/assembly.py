"""The launches of a split product.

Each block of the result has a flag. The launches that split its operands raise it at data that they cannot stand for.
The block's native product is launched too, and the flag decides which of the two does any work.
"""

import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from xetile.base import dtypes
from xetile.core import Launch, Machine, View
from xetile.linalg.planning import expanding, kernels, repacking
from xetile.linalg.planning.splitting import blocks
from xetile.linalg.planning.splitting.in_place import Halves, RotatedCopy
from xetile.linalg.planning.splitting.method import Method, memory_of
from xetile.linalg.planning.splitting.parts import Copies, Parts
from xetile.linalg.planning.splitting.residues import Residues
from xetile.linalg.problem import Problem
from xetile.tuning.config import Config

_FLOOR = 0.25  # of a launch's own time, is what a further one adds to a row of them


def native_launch(problem: Problem, machine: Machine, flag: int | None = None) -> Launch:
    """It has no temporaries. Of a Gram matrix it stores both triangles, so either can be mirrored."""
    inner = kernels.oriented(replace(problem, precision="", is_gram=False, flag=flag), {}, machine)[0]
    return kernels.launch_of(inner, kernels.best_configuration(inner, {}, machine), machine)


@dataclass(frozen=True)
class Split:
    """With no precision, it is a complex product that is only made real."""

    given: Problem
    machine: Machine

    @cached_property
    def _unpacked(self) -> View | None:
        """Packed weights that have no parts of their own become a plain array first."""
        weights, b = self.given.weights, self.given.b
        if weights is None or (weights.is_split and self.given.precision == "split" and self.given.acc == b.dtype):
            return None
        return expanding.plain_view(b)

    @cached_property
    def _way(self) -> tuple[type[Method], Problem]:
        """A native complex product takes the one that moves the fewest bytes, and may be transposed for that."""
        given = self.given if self._unpacked is None else replace(self.given, b=self._unpacked, weights=None)
        if given.precision:
            return Parts if given.acc == dtypes.float32 else Residues, given
        sides = [given] if given.is_gram else [given, given.transposed()]
        ways = [(kind, side) for kind in (RotatedCopy, Halves, Copies) for side in sides if kind.suits(side)]
        return min(ways, key=lambda way: way[0](way[1], blocks.real_sizes(given)[2], self.machine.target).moved())

    @property
    def _kind(self) -> type[Method]:
        return self._way[0]

    @property
    def problem(self) -> Problem:
        return self._way[1]

    def _method(self, block: Problem, depth: int) -> Method:
        is_gram = block.is_gram and block.out.shape == self.problem.out.shape
        return self._kind(replace(block, is_gram=is_gram), depth, self.machine.target)

    def _room(self, block: Problem, depth: int) -> int:
        return sum(x.nbytes for x in self._method(block, depth).temporaries)

    @cached_property
    def blocking(self) -> blocks.Blocking:
        return blocks.fitting(self.problem, self._room, self._kind.deepest, self._kind.cuts_depth)

    @cached_property
    def first(self) -> Method:
        """That of the largest block."""
        return self._method(blocks.first_block(self.problem, self.blocking), self.blocking.depth)

    @property
    def room(self) -> int:
        return sum(x.nbytes for x in self.first.temporaries)

    @property
    def stretches(self) -> int:
        count = blocks.block_count(self.problem, self.blocking)
        return count * len(self.first.spans)

    def seconds(self) -> float:
        """By the cost model."""
        constants, method = repacking.constants_of(self.machine), self.first
        product = kernels.best_configuration(method.product, {}, self.machine).seconds - constants.launch
        others = method.moved() / constants.bandwidth + method.launch_count * _FLOOR * constants.launch
        return float(constants.launch + self.stretches * (product * (1 + method.checking) + others))

    def launch(self, config: Config, tune: dict[str, Any]) -> Launch:
        """The first narrow product, with all the others before and after it. A smaller block is configured anew."""
        launches = [] if self._unpacked is None else [expanding.launch_of(self.given, self.machine.target)]
        products, configs = [], {self.first.problem.out.shape: config}
        last: list[Any] = [None, None]
        for block, places in blocks.blocks(self.problem, self.blocking):
            method = self._method(block, self.blocking.depth)
            operands = [(x, dict(places).get(x)) for x in (block.a, block.b)]
            if len(method.spans) == 1:
                method, last = replace(method, ready=tuple(map(operator.eq, operands, last))), operands
            own, shape = method.start(), block.out.shape
            configs[shape] = configs.get(shape) or kernels.best_configuration(method.product, tune, self.machine)
            for span in method.spans:
                before, product, after = method.over(span).stretch(span, configs[shape], self.machine)
                products.append(len(launches) + len(own) + len(before))
                own += [*before, product, *after]
            own += [native_launch(block, self.machine, flag=1)] if method.falls_back else []
            launches += [replace(x, places=places) for x in own]
        at, unpacked = products[0], [] if self._unpacked is None else [memory_of(self._unpacked)]
        return replace(
            launches[at],
            before=tuple(launches[:at]),
            after=tuple(launches[at + 1 :]),
            temporaries=(*self.first.temporaries, *unpacked),
        )
