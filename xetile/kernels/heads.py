"""A call of attention, and what it means for one head: which keys a query sees, and what becomes of their scores."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from xetile import group, tile
from xetile.kernels.caches import Cache
from xetile.kernels.recurrence import LOG2_E, Powers
from xetile.kernels.sums import sum_type
from xetile.tile import Index

Span = tuple[Index, Index]
QUICK_CAP = 256  # up to which a score is capped with an error too small for a weight of 16 bits to show


def is_shown(mask: Any) -> Any:
    return mask if mask.dtype == bool else mask != -math.inf


def _owner(x: Any) -> Any:
    """The module that makes tiles of this kind."""
    return group if isinstance(x, group.GroupTile) else tile


class Form(NamedTuple):
    """What a kernel compiles in of a call."""

    causal: bool
    last: bool  # the last query stands at the last key; otherwise the first stands at the first
    page: int  # keys; 0 where there are no pages
    is_scaled_first: bool = False  # the scale is not positive, so it cannot wait for the exponential
    has_small_cap: bool = False  # at most `QUICK_CAP`
    has_one_row: bool = False  # the mask is the same for all queries
    together: bool = False  # the rows of q are heads, whose queries all stand at one place

    def __call__(self, *parts: Any) -> "Attention":
        return Attention(self, *parts)


@dataclass(frozen=True)
class Attention:
    """Checked arguments: tensors on the host, and descriptors in a kernel. Any but the first few may be None."""

    form: Form
    q: Any
    k: Any
    v: Any
    out: Any
    scale: Any
    mask: Any = None  # of the scores' shape
    lengths: Any = None
    table: Any = None
    window: Any = None
    softcap: Any = None
    k_scales: Any = None  # with a column for each matrix of k
    v_scales: Any = None
    gain: Any = None  # of the result
    sinks: Any = None  # with a column for each matrix of q
    flag: Any = None  # of a split call: a word that is not zero if the native kernel must do the work

    def taken_apart(self) -> tuple[Form, list[Any]]:
        return self.form, list(vars(self).values())[1:]

    @property
    def keys(self) -> Any:
        """That a request has room for."""
        return self.k.shape[2] if self.table is None else self.table.shape[1] * self.form.page

    @property
    def reach(self) -> int:
        """The most keys that a query can see."""
        return int(min(self.keys, self.window or self.keys))

    @property
    def is_decoding(self) -> bool:
        """Whether each head has one query, which stands at the last key."""
        return bool(self.q.shape[2] == 1 and self.form.last and self.flag is None)

    @property
    def is_plain(self) -> bool:
        """Whether the keys and the values are matrices of the queries' type."""
        unscaled = self.k_scales is None and self.v_scales is None
        return bool(self.table is None and unscaled and self.q.dtype == self.k.dtype == self.v.dtype)

    def multiplied_as(self, x: Any) -> Any:
        """The type in which q, k or v takes part."""
        return self.out.dtype if x.dtype.itemsize == 1 else x.dtype

    def with_heads_as_queries(self) -> Self:
        """Of decoding. The heads that share their keys then read them together."""

        def moved(x: Any) -> Any:
            (batch, heads, _, depth), shared = x.shape, self.k.shape[1]
            strides = x.strides[0], x.strides[1] * (heads // shared), x.strides[1], x.strides[3]
            return x.restrided((batch, shared, heads // shared, depth), strides)

        form = self.form._replace(causal=False, together=True, has_one_row=False)
        others = {"mask": self.mask and moved(self.mask), "sinks": self.sinks and moved(self.sinks)}
        return replace(self, form=form, q=moved(self.q), out=moved(self.out), **others)

    def _cache(self, x: Any, scales: Any, request: Index, head: Index, keys: Index, dtype: Any) -> Cache:
        factors = None if scales is None else self._cache(scales, None, request, head, keys, sum_type(self.out))
        if self.table is None:
            matrix = x[request, head].clipped(None if self.lengths is None else keys, None)
            return Cache(matrix, dtype, factors, keys=keys)
        table = self.table.set_shape(self.table.rows, self.table.cols).advance(request, 0)
        return Cache(x, dtype, factors, table, self.form.page, head, keys)

    def head(self, number: Index = None) -> "Head":
        """In a kernel, one of the request that the grid's first axis gives. Unless named, it is that of the second."""
        own, keys = (tile.group_id(0), tile.group_id(1) if number is None else number), self.keys
        if self.lengths is not None:
            length = tile.item(tile.load(self.lengths, 0, own[0], (1, 1))).astype("int64")
            keys = tile.minimum(tile.maximum(length, 0), keys).astype("int32")
        place = own[0], own[1] // (self.q.shape[1] // self.k.shape[1]), keys
        k, v = (
            self._cache(x, y, *place, self.multiplied_as(x))
            for x, y in ((self.k, self.k_scales), (self.v, self.v_scales))
        )
        first = 0 if not self.form.last else keys - (1 if self.form.together else self.q.rows)
        mask, sinks = (None if x is None else x[own] for x in (self.mask, self.sinks))
        return Head(self, self.q[own], k, v, mask, self.out[own], keys, first, sinks)


@dataclass(frozen=True)
class Head:
    """One head of one request. A query or a key may be a scalar, or a tile of them."""

    call: Attention
    q: tile.Descriptor
    k: Cache
    v: Cache
    mask: Any
    out: tile.Descriptor
    keys: Index  # in use
    first: Index  # the key at which query 0 stands
    sinks: Any
    is_turned: bool = False  # its tiles of scores have a key in each row

    @property
    def hides(self) -> bool:
        """Whether a key in use may be hidden, and so hold anything."""
        return self.call.form.causal or self.mask is not None or self.call.window is not None

    @property
    def _is_added(self) -> bool:
        return self.mask is not None and self.mask.dtype != bool

    @property
    def _is_linear(self) -> bool:
        """Whether a score is a product, which the exponential scales."""
        return not (self._is_added or self.call.form.is_scaled_first) and self.call.softcap is None

    def _after(self, query: Any) -> Any:
        return self.first + 1 if self.call.form.together else query + (self.first + 1)

    def start(self, query: Any, multiple: int = 1) -> Any:
        """The first key that it sees, rounded down."""
        if (window := self.call.window) is None:
            return 0
        return tile.maximum(tile.maximum(self._after(query), window) - window, 0) // multiple * multiple

    def end(self, query: Any) -> Any:
        return tile.minimum(self._after(query), self.keys) if self.call.form.causal else self.keys

    def sees(self, query: Any, key: Any) -> Any:
        """Unless the mask hides it."""
        before = key < self.end(query)
        return before if self.call.window is None else before & (key >= self.start(query))

    def sees_all(self, queries: Span, keys: Span) -> Any:
        return (keys[1] <= self.end(queries[0])) & (keys[0] >= self.start(queries[1] - 1))

    def seers(self, keys: Span, multiple: int) -> Span:
        """The queries that may see some of these keys, from a multiple on."""
        start = tile.maximum(keys[0] - self.first, 0) // multiple * multiple if self.call.form.causal else 0
        stop, window = self.q.rows, self.call.window
        if window is not None:
            stop = tile.minimum(keys[1].astype("int64") - self.first + window - 1, stop).astype("int32")
        return start, tile.where(keys[0] < self.keys, stop, 0)

    def _capped(self, products: Any, is_quick: bool) -> Any:
        cap = self.call.softcap
        if not (is_quick and self.call.form.has_small_cap):
            return tile.tanh(products * (self.call.scale / cap)) * cap
        growth = tile.exp2(products * (2 * LOG2_E * self.call.scale / cap), flush=True)
        return tile.multiply_add(tile.reciprocal(growth + 1), -2 * cap, cap)

    def through_cap(self, slopes: Any, products: Any, is_quick: bool) -> Any:
        """From the gradient by the capped scores to that by the scaled products."""
        if self.call.softcap is None:
            return slopes
        level = self._capped(products, is_quick) * (1 / self.call.softcap)
        return slopes * (1 - level * level)

    def _mask_of(self, x: Any, row: Index, key: Index) -> Any:
        row, (queries, keys) = 0 if self.call.form.has_one_row else row, x.shape[:: -1 if self.is_turned else 1]
        shape = 1 if self.call.form.has_one_row else queries, keys
        load = _owner(x).load
        return load(self.mask.T, key, row, shape[::-1]) if self.is_turned else load(self.mask, row, key, shape)

    def scores(self, products: Any, row: Index, key: Index, is_quick: bool = False) -> Any:
        """Capped and masked, in the unit of `powers`. A quick one may be NaN where a hidden product is not finite."""
        is_plain = self.call.softcap is None
        x = (
            products
            if self._is_linear
            else products * self.call.scale
            if is_plain
            else self._capped(products, is_quick)
        )
        if self.mask is None:
            return x
        mask = self._mask_of(x, row, key)
        if not self._is_added:
            return tile.where(mask, x, -math.inf)
        added = mask.astype(x.dtype)
        x = tile.multiply_add(products, self.call.scale, added) if is_plain else x + added
        return x if is_quick else tile.where(is_shown(mask), x, -math.inf)

    def hidden(self, x: Any, row: Index, key: Index) -> Any:
        """With -inf for the keys that a query does not see."""
        i, j = _owner(x).indices(x.shape)[:: -1 if self.is_turned else 1]
        is_seen = j < self.end(i + row) - key
        is_seen = is_seen if self.call.window is None else is_seen & (j >= self.start(i + row) - key)
        return tile.where(is_seen, x, -math.inf)

    def powers(self, is_quick: bool = False) -> Powers:
        """A mask's least number would overflow in powers of two."""
        return Powers(self.call.scale * LOG2_E if self._is_linear else LOG2_E, is_quick and not self._is_added)

    def gained(self, x: Any) -> Any:
        return x if self.call.gain is None else x * self.call.gain

    def share(self, total: Any, origin: Any, powers: Powers, row: Index) -> Any:
        """What the sums of the queries from this row on are multiplied by at last. A sink is a key with no value."""
        if self.sinks is not None:
            sinks = _owner(total).load(self.sinks, row, 0, total.shape).astype(total.dtype)
            weight = powers.weights(sinks * (LOG2_E / powers.unit), origin)
            total = tile.where(total == 0, 0, total + weight)
        return self.gained(tile.where(total == 0, 0, 1 / total))
