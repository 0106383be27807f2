"""`einsum` as PyTorch's operator. Its gradient by an operand is another, of the slope and the other operands."""

import string
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from xetile.tensor.einsum import functions, subscripts
from xetile.torch.library import Rules, define
from xetile.torch.nn_operators import common_type

MOST = 8  # operands


def _present(operands: Sequence[Tensor | None]) -> list[Tensor]:
    return [x for x in operands if x is not None]


def _terms(text: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """With a letter for each axis, those under an ellipsis too."""
    inputs, output, _ = subscripts.parse(text, tuple((2,) * x.ndim for x in operands))
    spare = [letter for letter in string.ascii_letters if letter not in text]
    *terms, result = ("".join(spare[x] if isinstance(x, int) else x for x in term) for term in (*inputs, output))
    return terms, result


def _shape(text: str, precision: str | None, *given: Tensor | None) -> Tensor:
    terms, result = _terms(text, operands := _present(given))
    extents: dict[str, Any] = {}
    for term, x in zip(terms, operands, strict=True):
        extents |= {letter: n for letter, n in zip(term, x.shape, strict=True) if n != 1 or letter not in extents}
    return operands[0].new_empty([extents[letter] for letter in result], dtype=common_type(*operands))


def _slope_by(x: Tensor, term: str, others: dict[int, tuple[str, Tensor]], precision: str | None) -> Tensor:
    """It is constant along an axis that only this operand has, and zero off the diagonal of a repeated letter."""
    sizes, terms = dict(zip(term, x.shape, strict=True)), [own for own, _ in others.values()]
    kept = [letter for letter, size in sizes.items() if size != 1 and letter in "".join(terms)]
    total = einsum(f"{','.join(terms)}->{''.join(kept)}", precision, *(y for _, y in others.values()))
    total = total[tuple(slice(None) if letter in kept else None for letter in sizes)].expand(tuple(sizes.values()))
    total = total if x.is_complex() else total.real
    if len(sizes) == len(term):
        return total
    whole = total.new_zeros(x.shape)
    strides = [sum(step for own, step in zip(term, whole.stride(), strict=True) if own == letter) for letter in sizes]
    return whole.as_strided_scatter(total, total.shape, strides)


class _Rules(Rules):
    @staticmethod
    def derivatives(ctx: Any, slope: Tensor, needed: Sequence[bool]) -> Sequence[Tensor | None]:
        (text, precision), operands = ctx.options[:2], _present(ctx.saved_tensors)
        (terms, result), slopes = _terms(text, operands), list[Tensor | None]([None, None])
        for place, (x, term) in enumerate(zip(operands, terms, strict=True)):
            others = {at: (terms[at], y.conj()) for at, y in enumerate(operands)} | {place: (result, slope)}
            slopes.append(_slope_by(x, term, others, precision) if needed[2 + place] else None)
        return slopes


einsum = define(
    f"einsum(str subscripts, str? precision, {', '.join(f'Tensor? x{at}=None' for at in range(MOST))}) -> Tensor",
    lambda text, precision, *given: functions.einsum(text, *_present(given), order="C", precision=precision),
    _shape,
    _Rules,
)
