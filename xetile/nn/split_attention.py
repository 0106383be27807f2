"""The launches of float32 attention from bfloat16 parts, and of the native kernel behind them."""

import functools
from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.core import Device, Launch, Launcher, Tensor, View, round_up
from xetile.group.flags import set_flag
from xetile.group.parts import RUN, TERMS
from xetile.kernels import split_attention
from xetile.kernels.heads import Attention
from xetile.linalg import engine_trial
from xetile.linalg.planning.splitting import blocks, choice
from xetile.linalg.planning.splitting.method import FLAG_WORD
from xetile.linalg.planning.splitting.parts import splitting_launch
from xetile.linalg.problem import FLAG, SPLIT
from xetile.linalg.weights.classes import padded

_DEEPEST = 256
_FEWEST, _LEAST = 32, 1 << 24  # queries, and multiplications for the scores, that repay splitting


def _can_split(call: Attention) -> bool:
    return call.is_plain and call.q.dtype == dtypes.float32 and call.q.shape[-1] <= _DEEPEST


def check(call: Attention, precision: str) -> None:
    if not _can_split(call):
        raise ValueError(
            f"precision: {precision!r} splits float32 q, k and v with a depth of up to {_DEEPEST}, no block_table and "
            "no arrays of scales; leave it out"
        )


def is_default(call: Attention) -> bool:
    """Whether a call that names no precision is split. With few queries, splitting the keys would cost the most."""
    is_large = call.q.shape[2] >= _FEWEST and call.q.size * call.reach >= _LEAST
    trial = functools.partial(engine_trial.objection, device := call.q.device)
    return _can_split(call) and is_large and not choice.doubt(dtypes.float32, device.machine, trial)


def _parts_of(name: str, x: Tensor, count: int) -> View:
    return View.dense(
        name, dtypes.bfloat16, (*x.shape[:2], count * round_up(x.shape[2], RUN), round_up(x.shape[3], 32))
    )


def _splitter(device: Device, count: int, *pairs: tuple[View, View]) -> Launcher:
    target = device.machine.target
    after = tuple(splitting_launch(padded(x), parts, count, 0, FLAG_WORD, target) for x, parts in pairs)
    return device.prepare(Launch(set_flag, (FLAG_WORD,), target, 1, after=after))


def _halves(call: Attention) -> list[Attention]:
    """Of the requests, or else of the heads."""
    axis = int(call.q.shape[0] == 1)
    whole = call.k.shape[axis]

    def part(x: Any, start: int, stop: int) -> Any:
        each = x.shape[axis] // whole
        return x[(slice(None),) * axis + (slice(start * each, stop * each),)]

    names = [
        name
        for name in ("q", "k", "v", "out", "mask", "sinks", "lengths")[: 7 - axis]
        if getattr(call, name) is not None
    ]
    spans = (0, whole // 2), (whole // 2, whole)
    return [replace(call, **{name: part(getattr(call, name), *span) for name in names}) for span in spans]


def attend(call: Attention, precision: str | None, room: int = 0) -> None:
    """As many heads at a time as keep the parts within `room` bytes. With no `precision`, it may go native instead."""
    scheme, device = split_attention.Scheme(TERMS[precision or SPLIT], RUN), call.out.device
    arrays = {"q": call.q, "k": call.k, "v": call.v}
    room = room or max(blocks.LEAST_ROOM, sum(x.nbytes for x in (*arrays.values(), call.out)))
    views = [_parts_of(f"{name}, split", x, scheme.parts) for name, x in arrays.items()]
    fits = sum(x.nbytes for x in (*views, FLAG)) <= room
    if not fits and call.k.shape[:2] != (1, 1):
        for half in _halves(call):
            attend(half, precision, room)
        return
    values = device.temporaries((*views, FLAG), is_optional=not precision) if fits or precision else None
    if values is None:
        device.machine.target.attention(call)
        return
    pairs = zip((x.view(name) for name, x in arrays.items()), views, strict=True)
    device.cached(_splitter, scheme.parts, *pairs)(values | arrays)
    call, target = replace(call, flag=values[FLAG.name]), device.machine.target
    tiling = target.split_attention_tiling(views[0].shape[-1], views[2].shape[-1])
    scheme = scheme._replace(is_in_steps=tiling.depth < views[0].shape[-1])
    parts = (values[x.name] for x in views)
    split_attention.attend[tiling.grid(call)](call, *parts, tiling, scheme)
    target.attention(call)
