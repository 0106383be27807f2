"""Matrices behind views of several kinds, in buffers whose other elements are guard values."""

import numpy as np
from support import random, wide

import xetile as xt
from xetile import layout as ly

KEEP = ly.make_pass_through_transform


def each(descriptor, *transforms):
    ids = [[i] for i in range(len(transforms))]
    return ly.transform_tensor_descriptor(descriptor, transforms, ids, ids)


def packed(*lengths):
    return ly.make_naive_tensor_descriptor_packed(lengths, offset=5)


def padded(*shape):
    *batch, m, n = shape
    pads = ly.make_pad_transform(m - 3, 1, 2), ly.make_pad_transform(n - 5, 2, 3)
    return each(packed(*batch, m - 3, n - 5), *map(KEEP, batch), *pads)


def gathered(m, n):
    rows = np.random.default_rng(0).permutation(m + 4)[:m]
    return each(packed(m + 4, n), ly.make_indexing_transform(m, rows), KEEP(n))


def xor(m, n):
    swizzled = ly.transform_tensor_descriptor(packed(m, 128), [ly.make_xor_transform((m, 128))], [[0, 1]], [[0, 1]])
    return each(swizzled, KEEP(m), ly.make_slice_transform(128, 1, n + 1))


def volta(m, n):
    return ly.RowMajorVoltaTensorOpMultiplicandCrosswise(16, 32, -(-m // 16) * 16).descriptor((m, n))


def backwards(m, n):
    return ly.make_naive_tensor_descriptor((m, n), (-n - 2, -1), offset=m * (n + 2))


def folded(m, n):
    """Rows that are 7 apart share their memory."""
    return each(packed(7, n), ly.make_modulo_transform(7, m), KEEP(n))


def im2col(n, h, w, c):
    """For a 3 × 3 filter, with a padding of 1."""
    x = each(packed(n, h, w, c), KEEP(n), ly.make_pad_transform(h, 1, 1), ly.make_pad_transform(w, 1, 1), KEEP(c))
    windows = [KEEP(n), ly.make_embed_transform((3, h), (1, 1)), ly.make_embed_transform((3, w), (1, 1)), KEEP(c)]
    x = ly.transform_tensor_descriptor(x, windows, [[0], [1], [2], [3]], [[0], [1, 2], [3, 4], [5]])
    merges = [ly.make_merge_transform((n, h, w)), ly.make_merge_transform((3, 3, c))]
    return ly.transform_tensor_descriptor(x, merges, [[0, 2, 4], [1, 3, 5]], [[0], [1]])


class Viewed:
    """`.view` is on the device, and `.host` is what it holds at first. Small integers keep all sums exact."""

    def __init__(self, descriptor, dtype="f4", seed=0, **access):
        offsets = descriptor.offsets()
        self.valid = ~np.ma.getmaskarray(offsets)
        self.offsets = offsets.data[self.valid]
        self.before = np.full(self.offsets.max() + 40, 85 if np.dtype(dtype).kind in "iu" else np.nan, dtype)
        self.before[self.offsets] = np.round(wide(random(self.offsets.size, "c8" if dtype == "c8" else "f4", seed)))
        self.host = np.zeros(offsets.shape, wide(self.before).dtype)
        self.host[self.valid] = wide(self.before)[self.offsets]
        self.buffer = xt.asarray(self.before)
        self.view = ly.make_tensor_view(self.buffer, descriptor, **access)

    def assert_written(self, values):
        """By the view's operation, and nowhere else."""
        expected, operation = wide(self.before), self.view.operation.name
        if operation == "set":
            expected[self.offsets] = values[self.valid]
        else:
            (np.maximum if operation == "atomic_max" else np.add).at(expected, self.offsets, values[self.valid])
        np.testing.assert_array_equal(wide(xt.asnumpy(self.buffer)), wide(expected.astype(self.before.dtype)))
