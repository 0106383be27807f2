"""Checks of the positions, lengths and page numbers that the host knows. On a device, the kernels stay inside."""

import numpy as np

from xetile.core import cdiv
from xetile.kernels.heads import Attention
from xetile.linalg.integers import Known, first_outside

MOST_KEYS = 1 << 30  # of a request


def check_room(keys: int, cache: str, is_paged: bool) -> None:
    if keys > MOST_KEYS:
        source, mend = (f"block_table and {cache} have", "block_table") if is_paged else (f"{cache} has", cache)
        raise ValueError(
            f"{source} room for {keys:,} keys in a request, beyond the limit of {MOST_KEYS:,}; "
            f"pass only the part of {mend} that is in use"
        )


def check_positions(positions: Known | None, room: int, holder: str, mend: str) -> None:
    """A negative one marks padding."""
    if (position := first_outside(positions, None, room - 1)) is not None:
        raise ValueError(
            f"positions has {position}, past the end of {holder}, which has room for {room}; "
            f"{mend}, or mark the token as padding with -1"
        )


def _check_pages(numbers: Known, pages: int, are_used: bool) -> None:
    """Unless they are known to be in use, a negative one may be a filler."""
    if (page := first_outside(numbers, 0 if are_used else None, pages - 1)) is not None:
        raise ValueError(
            f"block_table has page {page}, but the cache has pages 0 to {pages - 1}; give each key in use one of those"
        )


def check_written_pages(table: Known | None, positions: Known | None, pages: int, page_size: int) -> None:
    """The positions are inside the table."""
    if table is None or not page_size:
        return
    if positions is None:
        _check_pages(table, pages, are_used=False)
        return
    requests, tokens = np.nonzero(positions >= 0)
    _check_pages(table[requests, positions[requests, tokens].astype(np.int64) // page_size], pages, are_used=True)


def check_read_keys(call: Attention, lengths: Known | None, table: Known | None) -> None:
    """A page that no query sees may have any number: one past a request's length, or one behind its window."""
    if (length := first_outside(lengths, 0, call.keys)) is not None:
        raise ValueError(f"lengths has {length}, but a request has room for {call.keys} keys; use 0 to {call.keys}")
    if table is None:
        return
    pages, queries, form = call.k.shape[0], call.q.shape[2], call.form
    if lengths is None and call.lengths is not None:
        _check_pages(table, pages, are_used=False)
        return
    ends = np.full((len(table), 1), call.keys) if lengths is None else lengths.astype(np.int64)[:, None]
    starts = ends - queries + 1 - call.window if form.last and call.window is not None else 0
    ends = np.minimum(ends, queries) if form.causal and not form.last else ends
    places = np.arange(table.shape[1])
    seen = (places >= starts // form.page) & (places < cdiv(ends, form.page))
    _check_pages(table[seen], pages, are_used=call.mask is None)
