"""Operation descriptors: tensors, their modes, operators and a precision, checked against one another."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from xetile.base import dtypes
from xetile.base.checks import as_integer
from xetile.base.dtypes import DType
from xetile.layout.transforms import integers
from xetile.linalg.pointwise.modes import Mode
from xetile.linalg.pointwise.operators import REAL_ONLY, Operator
from xetile.tensor.enums import BINARY, UNARY, Compute, member
from xetile.tensor.plans import sparse_tables
from xetile.tensor.plans.descriptors import BlockSparseTensorDescriptor, TensorDescriptor

_PLAIN = {dtypes.float16: [Compute.F16], dtypes.bfloat16: [Compute.BF16]}
_SINGLE = [Compute.TF32, Compute.TF32X3, Compute.BF16X9, Compute.F16X4]
_PRODUCTS = {
    dtypes.float32: [*_SINGLE, Compute.F16, Compute.BF16],
    dtypes.complex64: _SINGLE,
    dtypes.float64: [Compute.F32, Compute.INT8X8],
    dtypes.complex128: [Compute.F32, Compute.INT8X8],
}


class Operand(NamedTuple):
    name: str
    descriptor: Any
    modes: tuple[Mode, ...]
    operator: Operator = Operator.IDENTITY


def _operator(value: Any, argument: str, allowed: Iterable[Operator]) -> Operator:
    if (op := member(Operator, value, argument)) not in allowed:
        raise ValueError(f"{argument} is {op.name}; use one of {', '.join(x.name for x in allowed)}")
    return op


def _operand(
    name: str, x: Any, modes: Any, op: Any = "identity", allowed: Any = UNARY, sparse: bool = False
) -> Operand:
    if sparse != isinstance(x, BlockSparseTensorDescriptor):
        wanted = "BlockSparseTensorDescriptor" if sparse else "TensorDescriptor, an array or a view"
        raise TypeError(f"{name} is a {type(x).__name__}; this operation takes a {wanted}")
    try:
        descriptor = x if sparse or isinstance(x, TensorDescriptor) else TensorDescriptor.of(x)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} cannot be described: {error}") from None
    modes = list(modes) if isinstance(modes, Iterable) else modes
    if not isinstance(modes, list) or not all(isinstance(x, str) or hasattr(x, "__index__") for x in modes):
        raise TypeError(f"modes_{name} is {modes!r}; use a string, or a sequence of strings or integers")
    labels = tuple(x if isinstance(x, str) else operator.index(x) for x in modes)
    if len(labels) != len(descriptor.extents):
        raise ValueError(f"modes_{name} has {len(labels)} labels for extents {descriptor.extents}; give one for each")
    return Operand(name, descriptor, labels, _operator(op, f"op_{name}", allowed))


def _check_modes(operands: tuple[Operand, ...], reduces: bool, diagonals: bool) -> None:
    seen: dict[Mode, tuple[str, Any]] = {}
    for x in operands:
        cuts = getattr(x.descriptor, "sections", x.descriptor.extents)
        for mode, extent in zip(x.modes, cuts, strict=True):
            if (first := seen.setdefault(mode, (x.name, extent)))[1] != extent:
                raise ValueError(
                    f"mode {mode!r} has {first[1]} in {first[0]} and {extent} in {x.name}; make them equal"
                )
            if x.modes.count(mode) > 1 and (x is operands[-1] or not diagonals):
                raise ValueError(f"modes_{x.name} has {mode!r} twice; give each mode a label of its own")
            if not reduces and mode not in operands[-1].modes:
                raise ValueError(f"mode {mode!r} of {x.name} is not in the result; add it there, or use a reduction")


@dataclass(frozen=True, init=False)
class OperationDescriptor:
    """Made by the class methods. A tensor is a descriptor, or an array or view to take one from.

    Modes are a string of letters or a sequence of labels. The addend shares the result's description.
    """

    kind: str  # the method of a plan that executes it
    compute: Compute
    tag: int
    _operands: tuple[Operand, ...]  # the result is the last
    _binaries: tuple[Operator, ...]
    _padding: tuple[tuple[tuple[int, int], ...], complex] | None

    @classmethod
    def _make(cls, kind: str, operands: tuple[Operand, ...], binaries: dict[str, Any], compute: Any, tag: Any) -> Self:
        self, product = object.__new__(cls), "contract" in kind
        _check_modes(operands, product or kind == "reduce", kind in ("reduce", "contract", "contract_trinary"))
        ops = tuple(_operator(op, argument, BINARY) for argument, op in binaries.items())
        vars(self).update(kind=kind, tag=as_integer(tag, "tag"), _operands=operands, _binaries=ops, _padding=None)
        widest, out = self._widest, operands[-1]
        if widest.kind == "c" and out.descriptor.dtype.kind != "c":
            raise TypeError(f"{out.name} is {out.descriptor.dtype}, but an input is complex; use a complex result")
        if kind == "block_sparse_contract" and len({x.descriptor.dtype for x in operands}) > 1:
            raise TypeError("a, b and d differ in type; block-sparse tensors must share one")
        for x in operands:
            if widest.kind == "c" and x.operator in REAL_ONLY:
                raise TypeError(f"op_{x.name} is {x.operator.name}, which has no complex form; use real tensors")
        allowed = [Compute.F64 if dtypes.real_part(widest) == dtypes.float64 else Compute.F32]
        allowed += [] if kind == "block_sparse_contract" else (_PRODUCTS if product else _PLAIN).get(widest, [])
        vars(self)["compute"] = allowed[0] if compute is None else member(Compute, compute, "compute")
        if self.compute not in allowed:
            names = ", ".join(repr(x.value) for x in allowed)
            raise ValueError(f"compute is {self.compute.value!r}, which {kind} of {widest} lacks; use one of {names}")
        return self

    @classmethod
    def permutation(
        cls, a: Any, modes_a: Any, b: Any, modes_b: Any, *, op_a: Any = "identity", compute: Any = None, tag: int = 0,
        padding: Any = None, padding_value: complex = 0,
    ) -> Self:  # fmt: skip
        """B = alpha * op_a(A). `padding` has a (left, right) for each mode of B, whose array is that much larger."""
        self = cls._make("permute", (_operand("a", a, modes_a, op_a), _operand("b", b, modes_b)), {}, compute, tag)
        if padding is not None:
            pairs = [integers(pair, "padding", 0) for pair in padding] if isinstance(padding, Iterable) else [()]
            if len(pairs) != len(self._operands[-1].modes) or any(len(pair) != 2 for pair in pairs):
                raise ValueError(f"padding is {padding!r}; give a (left, right) for each mode of b")
            vars(self)["_padding"] = tuple(pairs), self._scalar(padding_value, "padding_value")
        return self

    @classmethod
    def elementwise_binary(
        cls, a: Any, modes_a: Any, c: Any, modes_c: Any, *,
        op_a: Any = "identity", op_c: Any = "identity", op_ac: Any = "add", compute: Any = None, tag: int = 0,
    ) -> Self:  # fmt: skip
        """D = op_ac(alpha * op_a(A), gamma * op_c(C)), and D is described as C is."""
        operands = _operand("a", a, modes_a, op_a), _operand("c", c, modes_c, op_c)
        return cls._make("elementwise_binary", operands, {"op_ac": op_ac}, compute, tag)

    @classmethod
    def elementwise_trinary(
        cls, a: Any, modes_a: Any, b: Any, modes_b: Any, c: Any, modes_c: Any, *,
        op_a: Any = "identity", op_b: Any = "identity", op_c: Any = "identity", op_ab: Any = "add", op_abc: Any = "add",
        compute: Any = None, tag: int = 0,
    ) -> Self:  # fmt: skip
        """D = op_abc(op_ab(alpha * op_a(A), beta * op_b(B)), gamma * op_c(C)), and D is described as C is."""
        operands = _operand("a", a, modes_a, op_a), _operand("b", b, modes_b, op_b), _operand("c", c, modes_c, op_c)
        return cls._make("elementwise_trinary", operands, {"op_ab": op_ab, "op_abc": op_abc}, compute, tag)

    @classmethod
    def reduction(
        cls, a: Any, modes_a: Any, c: Any, modes_c: Any, *,
        op_a: Any = "identity", op_c: Any = "identity", op_reduce: Any = "add", compute: Any = None, tag: int = 0,
    ) -> Self:  # fmt: skip
        """D = alpha * op_reduce(op_a(A)) + beta * op_c(C), over the modes that C and D lack."""
        operands = _operand("a", a, modes_a, op_a), _operand("c", c, modes_c, op_c)
        return cls._make("reduce", operands, {"op_reduce": op_reduce}, compute, tag)

    @classmethod
    def contraction(
        cls, a: Any, modes_a: Any, b: Any, modes_b: Any, c: Any, modes_c: Any, *,
        op_a: Any = "identity", op_b: Any = "identity", compute: Any = None, tag: int = 0,
    ) -> Self:  # fmt: skip
        """D = alpha * sum(op_a(A) * op_b(B)) + beta * C. The operators are IDENTITY or CONJ."""
        inputs = _factor("a", a, modes_a, op_a), _factor("b", b, modes_b, op_b)
        return cls._make("contract", (*inputs, _operand("c", c, modes_c)), {}, compute, tag)

    @classmethod
    def contraction_trinary(
        cls, a: Any, modes_a: Any, b: Any, modes_b: Any, c: Any, modes_c: Any, d: Any, modes_d: Any, *,
        op_a: Any = "identity", op_b: Any = "identity", op_c: Any = "identity", compute: Any = None, tag: int = 0,
    ) -> Self:  # fmt: skip
        """E = alpha * sum(op_a(A) * op_b(B) * op_c(C)) + beta * D. The operators are IDENTITY or CONJ."""
        inputs = _factor("a", a, modes_a, op_a), _factor("b", b, modes_b, op_b), _factor("c", c, modes_c, op_c)
        return cls._make("contract_trinary", (*inputs, _operand("d", d, modes_d)), {}, compute, tag)

    @classmethod
    def block_sparse_contraction(
        cls, a: Any, modes_a: Any, b: Any, modes_b: Any, c: Any, modes_c: Any, *, compute: Any = None, tag: int = 0
    ) -> Self:
        """D = alpha * sum(A * B) + beta * C, for the blocks that C and D store."""
        named = ("a", a, modes_a), ("b", b, modes_b), ("c", c, modes_c)
        return cls._make("block_sparse_contract", tuple(_operand(*x, sparse=True) for x in named), {}, compute, tag)

    @property
    def _widest(self) -> DType:
        return functools.reduce(dtypes.promote, (x.descriptor.dtype for x in self._operands))

    @property
    def scalar_type(self) -> DType:
        """What alpha, beta and gamma are rounded to."""
        return dtypes.promote(self._widest, dtypes.float32)

    def _scalar(self, value: Any, argument: str) -> complex:
        try:
            number = complex(value) if not isinstance(value, str) and not getattr(value, "ndim", 0) else None
        except (TypeError, OverflowError):
            number = None
        if number is None or (number.imag and self.scalar_type.kind != "c"):
            raise TypeError(f"{argument} is {value!r}; use a number that {self.scalar_type} can hold")
        return number

    def _size(self, *operands: Operand) -> int:
        return math.prod({m: n for x in operands for m, n in zip(x.modes, x.descriptor.extents, strict=True)}.values())

    def _pairing(self) -> tuple[int, Operand, Operand, Operand, Operand]:
        """Of three factors: the least count of products, the two to contract first, their result, and the third."""
        (*factors, out), options = self._operands, []
        for third in factors:
            x, y = (other for other in factors if other is not third)
            extents = dict(zip(x.modes + y.modes, x.descriptor.extents + y.descriptor.extents, strict=True))
            kept = {mode: extent for mode, extent in extents.items() if mode in third.modes + out.modes}
            between = Operand(
                "between",
                TensorDescriptor(list(kept.values()), None, dtypes.partial_type(self._widest), order="C"),
                tuple(kept),
            )
            options.append((self._size(x, y) + self._size(between, third, out), x, y, between, third))
        return min(options, key=operator.itemgetter(0))

    @property
    def flops(self) -> int:
        """Real additions and multiplications, apart from the scalars and the unary operators."""
        if self.kind == "block_sparse_contract":
            products = sparse_tables.products(*(sparse_tables.Sparse(x.descriptor, x.modes) for x in self._operands))
        elif self.kind == "contract_trinary":
            products = self._pairing()[0]
        elif self.kind == "contract":
            products = self._size(*self._operands)
        else:
            return self._size(*self._operands) * len(self._binaries) * (2 if self._widest.kind == "c" else 1)
        return int(products) * (8 if self._widest.kind == "c" else 2)

    @property
    def moved_bytes(self) -> int:
        """The least that it reads and writes, with an addend."""
        return sum(x.descriptor.nbytes for x in self._operands + self._operands[-1:] * (self.kind != "permute"))

    def __repr__(self) -> str:
        *inputs, out = ("".join(map(str, x.modes)) for x in self._operands)
        return f"<{self.kind} {','.join(inputs)}->{out}, {self._widest} in {self.compute.value}>"


def _factor(name: str, x: Any, modes: Any, op: Any) -> Operand:
    return _operand(name, x, modes, op, (Operator.IDENTITY, Operator.CONJ))
