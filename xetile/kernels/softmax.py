"""Softmax and its gradient, as layers of `rows`."""

from dataclasses import dataclass
from typing import Any

from xetile import tile
from xetile.kernels.recurrence import LOG2_E, Powers, Softmax
from xetile.kernels.rows import Block, Layer, Notes


@dataclass(frozen=True)
class Scaled(Layer):
    """What the layers that take the softmax of `scale * x` share. Their notes are a `Softmax`."""

    x: Any
    out: Any
    scale: Any
    is_scaled_first: bool  # the scale is not positive, so it cannot wait for the exponential

    notes = 2

    @property
    def powers(self) -> Powers:
        """A result of 16 bits lets the weights be flushed, and does not show the rounding of a lift."""
        unit, dtype = LOG2_E if self.is_scaled_first else self.scale * LOG2_E, self.out.dtype
        return Powers(unit, flush=dtype.itemsize == 2, lift=16 if dtype.name == "bfloat16" else 0)

    def scores(self, x: Any) -> Any:
        return x * self.scale if self.is_scaled_first else x

    def weighed(self, scores: Any) -> tuple[Notes, Any]:
        state, weights = Softmax.of(scores, self.powers)
        return [state.origin, state.sum], weights

    def merged(self, *notes: Any) -> Notes:
        state, _ = Softmax.of(notes[0], self.powers._replace(lift=0), notes[1])
        return [state.origin, state.sum]


@dataclass(frozen=True)
class Forward(Scaled):
    def terms(self, block: Block) -> list[Any]:
        """With room for the weights, which a row that fits then works out only once."""
        return [self.scores(super().terms(block)[0]), []]

    def summary(self, block: Block, *terms: Any) -> Notes:
        scores, kept = terms
        notes, weights = self.weighed(scores)
        kept.append(weights)
        return notes

    def write(self, block: Block, notes: Notes, *terms: Any) -> None:
        (origin, total), (scores, kept) = notes, terms
        block.store(self.out, (kept[0] if kept else self.powers.weights(scores, origin)) * (1 / total))


@dataclass(frozen=True)
class Rescaled(Scaled):
    """`x` has weights already, and each part of it has an origin of its own."""

    origins: Any

    def write(self, block: Block, notes: Notes, *terms: Any) -> None:
        origin, total = notes
        block.store(self.out, terms[0] * (self.powers.fading(block.down(self.origins, block.part), origin) / total))


@dataclass(frozen=True)
class Backward(Layer):
    dy: Any
    y: Any
    dx: Any
    scale: Any

    reads = held = 2

    def summary(self, block: Block, *terms: Any) -> Notes:
        dy, y = terms
        return [tile.reduce(dy * y, "sum", 1)]

    def write(self, block: Block, notes: Notes, *terms: Any) -> None:
        dy, y = terms
        block.store(self.dx, (dy - notes[0]) * y * self.scale)
