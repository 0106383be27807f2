"""Composable Kernel's transforms on NumPy indices, with no simplification, and random chains of them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xetile import layout as ly


class Step(NamedTuple):
    transform: ly.Transform
    upper: list[int]
    lower: Callable
    valid: Callable = lambda *u: True


def unravel(u, lengths):
    places = [u // math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]
    return places[:1] + [place % length for place, length in zip(places[1:], lengths[1:], strict=True)]


def dot(u, factors):
    return [sum(x * factor for x, factor in zip(u, factors, strict=True))]


def of_one(rng, n):
    """A transform of one dimension of length `n`."""
    a, b, i, up = rng.randint(0, 3), rng.randint(0, 3), rng.randrange(n), rng.randint(1, 9)
    part = rng.choice([d for d in range(1, n + 1) if n % d == 0])
    end, table = rng.randint(i + 1, n), np.array([rng.randrange(n) for _ in range(up)])
    taps = rng.randint(1, min(n, 3))
    window = [taps, (n - taps) // (a + 1) + 1]

    def inside(left):
        """A pad tests both ends, which matters only to an index that an offset has moved outside."""
        return lambda u: (left <= u) & (u < left + n)

    steps = [
        Step(ly.make_pass_through_transform(n), [n], lambda u: [u]),
        Step(ly.make_pad_transform(n, a, b), [a + n + b], lambda u: [u - a], inside(a)),
        Step(ly.make_left_pad_transform(n, a), [a + n], lambda u: [u - a], inside(a)),
        Step(ly.make_right_pad_transform(n, b), [n + b], lambda u: [u], inside(0)),
        Step(ly.make_pad_transform(n, a, b, skip_check=True), [a + n + b], lambda u: [u - a]),
        Step(ly.make_embed_transform(window, [1, a + 1]), window, lambda *u: dot(u, [1, a + 1])),
        Step(ly.make_unmerge_transform([n // part, part]), [n // part, part], lambda *u: dot(u, [part, 1])),
        Step(ly.make_freeze_transform(i), [], lambda: [i]),
        Step(ly.make_slice_transform(n, i, end), [end - i], lambda u: [u + i]),
        Step(ly.make_offset_transform(n, a - b), [n], lambda u: [u + a - b]),
        Step(ly.make_modulo_transform(i + 1, up), [up], lambda u: [u % (i + 1)]),
        Step(ly.make_indexing_transform(up, table), [up], lambda u: [table.take(u, mode="clip")]),
    ]
    return rng.choice(steps)


def of_group(rng, lengths):
    if not lengths:
        n = rng.randint(1, 3)
        return Step(rng.choice([ly.make_insert_transform(n), ly.make_replicate_transform([n])]), [n], lambda u: [])
    if len(lengths) == 1:
        return of_one(rng, lengths[0])
    if len(lengths) == 2 and lengths[1].bit_count() == 1 and rng.random() < 0.7:
        return Step(ly.make_xor_transform(lengths), lengths, lambda u, v: [u, v ^ u % lengths[1]])
    return Step(ly.make_merge_transform(lengths), [math.prod(lengths)], lambda u: unravel(u, lengths))


def split(items, counts):
    return [[items.pop() for _ in range(count)] for count in counts]


def random_chain(rng, depth):
    """A descriptor, and the offsets and the validity of its elements by the model."""
    lengths = [rng.choice([1, 2, 3, 4, 5, 6, 8]) for _ in range(rng.randint(1, 3))]
    strides = [rng.choice([rng.randint(-9, 40), math.prod(lengths[axis + 1 :])]) for axis in range(len(lengths))]
    descriptor, stages = ly.make_naive_tensor_descriptor(lengths, strides, offset=1000), []
    while len(stages) < depth and math.prod(lengths) < 2000:
        counts = [0] * (rng.random() < 0.15)
        while sum(counts) < len(lengths):
            counts.append(min(rng.choice([1, 1, 2, 3]), len(lengths) - sum(counts)))
        lowers = split(rng.sample(range(len(lengths)), len(lengths)), counts)
        steps = [of_group(rng, [lengths[i] for i in ids]) for ids in lowers]
        rank = sum(len(step.upper) for step in steps)
        uppers = split(rng.sample(range(rank), rank), [len(step.upper) for step in steps])
        descriptor = ly.transform_tensor_descriptor(descriptor, [step.transform for step in steps], lowers, uppers)
        named = {i: n for step, ids in zip(steps, uppers, strict=True) for i, n in zip(ids, step.upper, strict=True)}
        lengths = [named[i] for i in range(rank)]
        stages.append(list(zip(steps, lowers, uppers, strict=True)))
    index, valid = dict(enumerate(np.indices(lengths))), np.ones(lengths, bool)
    for stage in reversed(stages):
        below = {}
        for step, lower_ids, upper_ids in stage:
            upper = [index[i] for i in upper_ids]
            valid &= step.valid(*upper)
            below.update(zip(lower_ids, step.lower(*upper), strict=True))
        index = below
    offsets = 1000 + dot([index[i] for i in range(len(strides))], strides)[0]
    return descriptor, np.broadcast_to(offsets, lengths), valid
