"""Products whose result a work-group goes on with, while it still has it: GEMM with softmax, and the MLP."""

import math
from typing import Any

from xetile import group, tile
from xetile.kernels.rows import Block, Tiling
from xetile.kernels.softmax import Scaled
from xetile.kernels.sums import sum_type
from xetile.tile import Index


@tile.function
def _scores(layer: Scaled, b: Any, step: int, block: Block) -> Any:
    """The layer's `x` is the left factor."""
    (height, width), columns = block.tiling.shape, layer.out.shape[-1]
    left = group.along(block.matrix(layer.x), block.row, (height, step))
    right = group.down(block.matrix(b), block.col, (step, width))
    logits = group.zeros((height, width), sum_type(layer.out))
    for _, x, y in group.pipeline(0, layer.x.shape[-1], left, right):
        logits = tile.mma(x, y, logits)
    scores = layer.scores(logits)
    if block.col + width > columns:
        scores = tile.where(group.indices((height, width))[1] + block.col < columns, scores, -math.inf)
    return scores


@tile.kernel
def product_softmax(layer: Scaled, b: Any, notes: Any, stores: bool, step: tile.Constant, tiling: Tiling) -> None:
    """Where a row has several parts, each leaves its notes and, if it `stores` them, its weights."""
    block = Block(tiling.place[0] * tiling.shape[0], tiling.place[1], tiling)
    found, weights = layer.weighed(_scores(layer, b, step, block))
    if stores:
        block.store(layer.out, weights * (1 / found[1]) if notes is None else weights)
    for place, x in enumerate(() if notes is None else found):
        block.note(notes[place], x)


@tile.kernel
def product_again(layer: Scaled, b: Any, notes: Any, step: tile.Constant, tiling: Tiling) -> None:
    """With the notes of whole rows. A short product costs less than reading its weights back."""
    block = Block(tiling.place[0] * tiling.shape[0], tiling.place[1], tiling)
    origin, total = (group.hold(block.down(notes[place])) for place in range(layer.notes))
    block.store(layer.out, layer.powers.weights(_scores(layer, b, step, block), origin) * (1 / total))


def _biased(x: Any, bias: Any, col: Index) -> Any:
    return x if bias is None else x + group.load(bias, 0, col, (1, x.shape[1]))


@tile.kernel
def mlp(x: Any, w1: Any, b1: Any, w2: Any, b2: Any, out: Any, activate: tile.Constant, sizes: tile.Constant) -> None:
    """`sizes` are a work-group's rows, its inputs, a block of the hidden layer, and its outputs."""
    rows, inputs, step, outputs = sizes
    row, dtype = tile.group_id() * rows, sum_type(out)
    left, sums = group.load(x, row, 0, (rows, inputs), lasting=True), group.zeros((rows, outputs), dtype)
    weights = group.along(w1, 0, (inputs, step)), group.down(w2, 0, (step, outputs))
    for col, first, second in group.pipeline(0, w1.cols, *weights):
        hidden = activate(_biased(tile.mma(left, first, group.zeros((rows, step), dtype)), b1, col))
        hidden = tile.where(
            group.indices(hidden.shape)[1] + col < w1.cols, hidden, 0
        )  # an infinite input makes NaNs there
        sums = tile.mma(hidden.astype(out.dtype), second, sums)
    tile.store(out, row, 0, _biased(sums, b2, 0))
