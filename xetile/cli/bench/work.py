"""What an operation gives the harness for one case: its inputs, each library's way to do it, and a check."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xetile.base.dtypes import DType
from xetile.cli.type_names import DTYPES

Array = Any  # Any library's array, or a library's module. They share no base class.
Host = NDArray[Any]
Sizes = Sequence[int]
Formula = Callable[..., Array]  # It takes a library's module, and then that library's arrays.
Judge = Callable[[list[Host]], str | None]  # It says what is wrong with a call's results.

_PERIOD = 4_194_301  # A larger input repeats so many random values. It is prime, so no two rows are alike.
_TOLERANCES = {"fp64": 1e-11, "complex128": 1e-11, "fp32": 1e-4, "complex64": 1e-4, "tf32": 5e-3, "fp16": 5e-3}
_COARSEST = 0.02


class Input(NamedTuple):
    """A random array that has not been drawn yet."""

    shape: tuple[int, ...]
    dtype: DType
    scale: float = 1  # The width of the floats' range around zero, or the share of the booleans that are true.
    transposed: bool = False  # Its matrices are column-major.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def draw(self, rng: np.random.Generator) -> Host:
        count = min(math.prod(self.shape), _PERIOD)
        values: Host
        if self.dtype.kind == "b":
            values = rng.random(count) < self.scale
        elif self.dtype.kind in "iu":
            byte = np.iinfo(f"{self.dtype.kind}1")
            values = rng.integers(byte.min, byte.max + 1, count)
        elif self.dtype.kind == "c":
            values = self.scale * (rng.random(2 * count) - 0.5).view(complex)
        else:
            values = self.scale * (rng.random(count) - 0.5)
        if self.transposed:
            return np.resize(values.astype(self.dtype), (*self.shape[:-2], self.shape[-1], self.shape[-2])).mT
        return np.resize(values.astype(self.dtype), self.shape)


class Inputs(NamedTuple):
    """Describes the inputs of a case in its type, which has its usual name here."""

    name: str

    @property
    def dtype(self) -> DType:
        return DTYPES[self.name]

    def __call__(self, *shape: int, scale: float = 1, transposed: bool = False) -> Input:
        return Input(shape, self.dtype, scale, transposed)

    @property
    def tolerance(self) -> float:
        """The error that a result may have, as a share of its largest element."""
        return 0 if self.dtype.kind in "biu" else _TOLERANCES.get(self.name, _COARSEST)


class Way(NamedTuple):
    """One contender. Only `call` is timed."""

    call: Formula
    prepare: Formula = lambda xp, *arrays: arrays  # It makes the arguments of `call` from the inputs.
    finish: Callable[[Host], Host] = lambda result: result  # It turns a result into the layout that is checked.
    context: Callable[[Array], AbstractContextManager[object]] = nullcontext
    yardstick: bool = False  # It does other work, for comparison. It is not checked, and yields to any true peer.
    devices: tuple[str, ...] = ("cpu", "xe", "card")


@dataclass(frozen=True)
class Work:
    inputs: Sequence[Input | Host]
    ours: Way
    peers: Mapping[str, Way]  # The first word of a name is the library.
    check: Callable[..., Judge]  # It takes the inputs on the host.
    operations: float = 0  # Only the real multiplications and additions of products count.
    streams: bool = True  # Each byte of the arguments and of the results must be read or written.


def alike(formula: Formula, in_torch: Formula | None = None, *, fusable: bool = False) -> dict[str, Way]:
    """The ways of the libraries that follow NumPy, and PyTorch's, which is also compiled if that may fuse it."""
    ways = dict.fromkeys(("dpnp", "numpy", "cupy"), Way(formula)) | {"torch": Way(in_torch or formula)}
    return ways | ({"inductor": ways["torch"]} if fusable else {})


def by_autograd(forward: Formula) -> Way:
    """PyTorch's backward pass alone. The first input is the gradient by the result, and `forward` takes the others."""

    def prepare(torch: Array, dy: Array, *inputs: Array) -> tuple[Array, ...]:
        with torch.inference_mode(False):
            leaves = [x.clone().requires_grad_() for x in inputs]
            return forward(torch, *leaves), leaves, dy.clone()

    return Way(lambda torch, y, leaves, dy: torch.autograd.grad(y, leaves, dy, retain_graph=True), prepare)


def wide(x: Host) -> Host:
    return x.astype(np.int64 if x.dtype.kind in "biu" else complex if x.dtype.kind == "c" else float)


def near(expected: Host | tuple[Host, ...], tolerance: float, part: Callable[[Host], Host] = np.asarray) -> Judge:
    """A judge that compares `part` of each result with what is expected."""

    def fault(results: list[Host]) -> str | None:
        for result, exact in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
            got = part(result)
            if got.shape != np.shape(exact):
                return f"its shape is {got.shape}, not {np.shape(exact)}"
            error, largest = np.abs(wide(got) - exact).max(), np.abs(exact).max()
            if not error <= tolerance * largest:
                return f"it is off by {error:.3g}, where the largest element is {largest:.3g}"
        return None

    return fault


def ends(x: Host) -> Host:
    """The first, the middle and the last entry along the first axis."""
    return x[sorted({0, len(x) // 2, len(x) - 1})]


def by_numpy(formula: Formula, tolerance: float, sampled: int = 0) -> Callable[..., Judge]:
    """A check against `formula` in double precision.

    The first `sampled` inputs share the result's first axis, of which only the `ends` are then worked out.
    """

    def check(*inputs: Host) -> Judge:
        arguments = [wide(ends(x) if place < sampled else x) for place, x in enumerate(inputs)]
        return near(formula(np, *arguments), tolerance, ends if sampled else np.asarray)

    return check
