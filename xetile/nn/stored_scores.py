"""Attention and its gradients as plain products, for types and depths whose tiles outgrow a GPU's registers.

The scores of a band of queries lie in memory at a time. A band is as high as a room allows, so memory grows only in
step with the sequences.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from xetile.base.dtypes import DType
from xetile.core import Tensor, View, cdiv, round_up
from xetile.kernels import stored_scores as kernels
from xetile.kernels.heads import Attention
from xetile.kernels.rows import Parts
from xetile.kernels.sums import sum_type
from xetile.linalg import copies
from xetile.linalg.gemm import gemm
from xetile.linalg.planning.splitting.blocks import LEAST_ROOM
from xetile.linalg.problem import NATIVE

_BAND, _LINE = 128, 32  # of which a band's queries, and the elements of a row of scores, are multiples
_SPANS = 8  # different numbers of keys that the bands have, since each is planned anew
_WORTH_SKIPPING = 1 << 23  # scores in a band, that repay its launches


@dataclass(frozen=True)
class _Gradients(Parts):
    dy: Any
    by_weights: Any
    by_products: Any
    by_sinks: Any


class Band(NamedTuple):
    queries: slice
    keys: slice  # among which are all that they see

    @property
    def shape(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start


class NoRoomError(Exception):
    """The device lacks the memory for the scores. Nothing has been launched."""


def _empty(call: Attention, shape: tuple[int, ...], dtype: DType) -> Tensor:
    if (found := call.q.device.temporaries([View.dense("", dtype, shape)], is_optional=True)) is None:
        raise NoRoomError
    empty: Tensor = found[""]
    return empty


def _copy(x: Tensor, out: Tensor) -> None:
    copies.copy(x.view("x"), out.view("out"), {"x": x, "out": out}, out.device)


def _reach(call: Attention) -> int:
    """The most keys that a query sees. Without causality, a window hides none of the later ones."""
    return call.reach if call.form.causal else int(call.keys)


def _height(call: Attention, matrices: int) -> int:
    """Of a band with so many matrices of scores. Causality and windows hide more keys from a lower one."""
    (batch, heads, queries, _), tallest = call.q.shape, max(_reach(call), 4 * _BAND)
    room = max(LEAST_ROOM, sum(x.nbytes for x in (call.q, call.k, call.v, call.out)))
    row = batch * heads * round_up(min(call.keys, 3 * tallest), _LINE)
    most = room // (row * matrices * (sum_type(call.q).itemsize + 2 * (call.q.itemsize == 2)))
    if call.form.causal:
        most = min(most, tallest, max(queries // 4, _WORTH_SKIPPING // row))
    bands = cdiv(queries, max(most // _BAND, 1) * _BAND)
    return int(min(queries, round_up(cdiv(queries, bands), _BAND)))


def _bands(call: Attention, matrices: int) -> list[Band]:
    queries, keys, height, bands = call.q.shape[2], call.keys, _height(call, matrices), []
    first, unit = (keys - queries) * call.form.last, round_up(cdiv(_reach(call), _SPANS), _BAND)
    for top in range(0, queries, height):
        bottom = min(top + height, queries)
        start = max(top + first + 1 - (call.window or math.inf), 0)
        end = bottom + first if call.form.causal else keys
        start = int(min(start, keys - 1)) // unit * unit
        bands.append(Band(slice(top, bottom), slice(start, min(round_up(max(end, start + 1), unit), keys))))
    return bands


class _Room:
    """For one band after another. The heads that share their keys lie one below another."""

    def __init__(self, call: Attention, height: int, width: int, dtype: DType) -> None:
        self._shape, self._shared = call.q.shape[:2], call.k.shape[1]
        self._memory = _empty(call, (*self._shape, height, round_up(width, _LINE)), dtype)

    def by_head(self, height: int, width: int) -> Tensor:
        return self._memory.reshape(*self._shape, height, round_up(width, _LINE))[..., :width]

    def stacked(self, height: int, width: int) -> Tensor:
        batch, heads = self._shape
        rows = heads // self._shared * height
        return self._memory.reshape(batch, self._shared, rows, round_up(width, _LINE))[..., :width]

    def holding(self, x: Tensor) -> Tensor:
        """A band of q or of dy, stacked."""
        if self._shape[1] == self._shared:
            return x
        _copy(x, self.by_head(*x.shape[2:]))
        return self.stacked(*x.shape[2:])


def _score_rooms(call: Attention, bands: list[Band]) -> tuple[_Room, _Room]:
    """For products, and for what is made of them."""
    height, width = (max(sides) for sides in zip(*(band.shape for band in bands), strict=True))
    wide = _Room(call, height, width, sum_type(call.q))
    return wide, _Room(call, height, width, call.q.dtype) if call.q.itemsize == 2 else wide


def _multiply(a: Tensor, b: Tensor, out: Tensor, adds: bool = False) -> None:
    """Either of `a` and `out` may have several heads for each of `b`."""

    def grouped(x: Tensor) -> Tensor:
        served = x.shape[1] // b.shape[1]
        shape, strides = (x.shape[0], b.shape[1], served, *x.shape[2:]), x.strides
        return x.restrided(shape, (strides[0], strides[1] * served, *strides[1:]))

    gemm(grouped(a), b[:, :, None], grouped(out) if adds else None, out=grouped(out), precision=NATIVE)


def _turned(x: Tensor) -> Tensor:
    return x.transpose(0, 1, 3, 2)


def _weigh(call: Attention, rows: slice, keys: slice, products: Tensor, *results: Any) -> None:
    tiling = kernels.tiling_for(products.shape[3])
    grid = *products.shape[:2], cdiv(products.shape[2], tiling.queries)
    kernels.weigh[grid](call, rows.start, keys.start, products, *results, tiling)


def attend(call: Attention) -> None:
    rooms = _score_rooms(call, bands := _bands(call, 1))
    for band in bands:
        (rows, keys), (products, weights) = band, (x.by_head(*band.shape) for x in rooms)
        _multiply(call.q[:, :, rows], _turned(call.k[:, :, keys]), products)
        _weigh(call, rows, keys, products, weights, None)
        _multiply(weights, call.v[:, :, keys], call.out[:, :, rows])
    if call.form.causal or call.mask is not None or call.window is not None:
        kernels.mend[*call.out.shape[:2], *map(cdiv, call.out.shape[2:], kernels.CHECKED)](call)


def gradients(call: Attention, dy: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> Tensor:
    """Gives each query's part of the gradient by its head's sink."""
    bands, dtype = _bands(call, 2), sum_type(dq)
    by_sinks = _empty(call, (*dq.shape[:3], 1), dtype)
    scores, slopes = _score_rooms(call, bands), _score_rooms(call, bands)
    q_room, dy_room = (_Room(call, bands[0].shape[0], x.shape[3], x.dtype) for x in (dq, dy))
    adds = bands[0].shape != (dq.shape[2], call.keys)
    sums = [_empty(call, x.shape, dtype) if adds and x.dtype != dtype else x for x in (dk, dv)]
    for x in sums * adds:
        copies.clear(x)
    for band in bands:
        (rows, keys), sides = band, band.shape
        products, weights, by_weights, by_products = (x.by_head(*sides) for x in (*scores, *slopes))
        q, k, v, by_results = call.q[:, :, rows], call.k[:, :, keys], call.v[:, :, keys], dy[:, :, rows]
        _multiply(q, _turned(k), products)
        _multiply(by_results, _turned(v), by_weights)
        _weigh(call, rows, keys, products, weights, _Gradients(dy, by_weights, by_products, by_sinks[:, :, rows]))
        _multiply(by_products, k, dq[:, :, rows])
        _multiply(_turned(slopes[1].stacked(*sides)), q_room.holding(q), sums[0][:, :, keys], adds)
        _multiply(_turned(scores[1].stacked(*sides)), dy_room.holding(by_results), sums[1][:, :, keys], adds)
    for x, out in zip(sums, (dk, dv), strict=True):
        if x is not out:
            _copy(x, out)
    return by_sinks[..., 0]
