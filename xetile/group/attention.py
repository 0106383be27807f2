"""A call of attention, and what it means for one head: which keys a query sees, and what becomes of their scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from xetile import tile
from xetile.base import dtypes
from xetile.group import scores
from xetile.group.caches import Cache
from xetile.group.sums import has_non_finite, is_finite
from xetile.group.work import Span
from xetile.tile import Index, Tile


class Form(NamedTuple):
    """What a kernel compiles in of a call."""

    causal: bool
    last: bool  # the last query stands at the last key; otherwise the first stands at the first
    page: int  # keys; 0 where there are no pages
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

    def taken_apart(self) -> tuple[Form, list[Any]]:
        return self.form, list(vars(self).values())[1:]

    @property
    def keys(self) -> Any:
        """That a request has room for."""
        return self.k.shape[2] if self.table is None else self.table.shape[1] * self.form.page

    @property
    def is_decoding(self) -> bool:
        """Whether each head has one query, which stands at the last key."""
        return bool(self.q.shape[2] == 1 and self.form.last)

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

        form = self.form._replace(causal=False, together=True)
        return replace(self, form=form, q=moved(self.q), out=moved(self.out), mask=self.mask and moved(self.mask))

    def _cache(self, x: Any, scales: Any, request: Index, head: Index, keys: Index, dtype: Any) -> Cache:
        factors = None if scales is None else self._cache(scales, None, request, head, keys, scores.sum_type(self.out))
        if self.table is None:
            return Cache(x[request, head].clipped(None if self.lengths is None else keys, None), dtype, factors)
        table = self.table.set_shape(self.table.rows, self.table.cols).advance(request, 0)
        return Cache(x, dtype, factors, table, self.form.page, head, keys)

    def head(self, request: Index = None, head: Index = None) -> "Head":
        """In a kernel. Unless it is named, it is that of the first two axes of the grid."""
        own, keys = (tile.group_id(0), tile.group_id(1)) if request is None else (request, head), self.keys
        if self.lengths is not None:
            length = tile.item(tile.load(self.lengths, 0, own[0], (1, 1))).astype(dtypes.int64)
            keys = tile.minimum(tile.maximum(length, 0), keys).astype(dtypes.int32)
        place = own[0], own[1] // (self.q.shape[1] // self.k.shape[1]), keys
        k, v = (
            self._cache(x, y, *place, self.multiplied_as(x))
            for x, y in ((self.k, self.k_scales), (self.v, self.v_scales))
        )
        first = 0 if not self.form.last else keys - (1 if self.form.together else self.q.rows)
        return Head(self, self.q[own], k, v, None if self.mask is None else self.mask[own], self.out[own], keys, first)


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

    @property
    def hides(self) -> bool:
        """Whether a key in use may be hidden, and so hold anything."""
        return self.call.form.causal or self.mask is not None or self.call.window is not None

    @property
    def is_linear(self) -> bool:
        """Whether a score is just a product times the scale."""
        return self.mask is None and self.call.softcap is None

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

    def bent(self, x: Tile, row: Index, key: Index, turned: bool = False) -> Any:
        """Scaled products, capped and masked. They have a query in each row or, if `turned`, in each column."""
        if (cap := self.call.softcap) is not None:
            x = tile.tanh(x * (1 / cap)) * cap
        if self.mask is None:
            return x
        return scores.masked(
            x, tile.load(self.mask.T, key, row, x.shape) if turned else tile.load(self.mask, row, key, x.shape)
        )

    def hidden(self, x: Tile, row: Index, key: Index, turned: bool = False) -> Any:
        """With -inf for the keys that a query does not see."""
        i, j = tile.indices(x.shape)[:: -1 if turned else 1]
        return tile.where(self.sees(i + row, j + key), x, -math.inf)

    def units(self) -> tuple[Any, Callable[[Any, Tile], Any]]:
        """The factor for products, and the `weights` for its unit. In base 2, a mask's least number would overflow."""
        if self.is_linear:
            return self.call.scale * scores.LOG2_E, lambda x, origin: tile.exp2(x - origin)
        return self.call.scale, scores.weights

    def share(self, total: Tile | tile.Scalar) -> Any:
        """What a query's sums are multiplied by at last."""
        share = tile.where(total == 0, 0, 1 / total)
        return share if self.call.gain is None else share * self.call.gain

    @tile.function
    def restore(self, rows: Span, cols: Span) -> None:
        """Adds each value that is not finite to the stored results of the queries that see its key."""
        shape, dtype = (4, tile.target().width), scores.sum_type(self.out)
        out = self.out.clipped(rows[1], cols[1])
        tile.fence(scope="group")
        for col in range(cols[0], cols[1], shape[1]):
            for key in range(self.start(rows[0]), self.end(rows[1] - 1)):
                value = self.v.load(key, col, (1, shape[1])).astype(dtype) * self.share(tile.scalar(1, dtype))
                if has_non_finite(value):
                    for row in range(rows[0], rows[1], shape[0]):
                        seen = self.sees(tile.indices(shape)[0] + row, key)
                        if self.mask is not None:
                            seen &= scores.is_shown(tile.load(self.mask, row, key, (shape[0], 1)))
                        added = tile.where(seen & ~is_finite(value), value, 0)
                        tile.store(out, row, col, tile.load(out, row, col, shape) + added)
                        tile.fence(scope="group")
