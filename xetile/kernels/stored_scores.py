"""The kernels between attention's products, where those are launches of their own and the scores lie in memory."""

from typing import Any

from xetile import group, tile
from xetile.kernels.attention import Tiling, Walk
from xetile.kernels.attention_backward import dots_of
from xetile.kernels.heads import Attention
from xetile.kernels.recurrence import Softmax
from xetile.kernels.repair import Repairs

_TEAM, _WIDTHS = 8, (64, 256)
CHECKED = 8, 32  # of the results, by one sub-group


def tiling_for(keys: int) -> Tiling:
    width = _WIDTHS[keys > 2 * _WIDTHS[0]]
    return Tiling(_TEAM * _WIDTHS[1] // width, width, 0, 0, group.Layout((_TEAM, 1)))


@tile.kernel(sub_groups=_TEAM)
def weigh(
    call: Attention, first_query: int, first_key: int, products: Any, weights: Any, gradients: Any, tiling: Tiling
) -> None:
    """From `q @ k.mT` to the softmax's weights. The matrices have all the keys that their queries see.

    `gradients` is None, or has `dy`, `dy @ v.mT`, room for the gradient by the products, and room for each query's part
    of that by its sink. A result may take the place of what it is made from.
    """
    head, own, shape = call.head(), (tile.group_id(0), tile.group_id(1)), (tiling.queries, tiling.keys)
    top = tile.group_id(2) * tiling.queries
    walk, powers = Walk(head, first_query + top, 0, tiling), head.powers()
    state = Softmax.start(shape, walk.dtype)
    for col in tile.at_least_once(0, products.cols, tiling.keys):
        state = state.step(walk.scores(group.load(products[own], top, col, shape), first_key + col), powers)[0]
    total = state.sum
    share = group.hold(head.share(total, state.origin, powers, walk.row))
    if gradients is not None:
        dots = group.hold(dots_of(walk, gradients.dy[own]))
        tile.store(gradients.by_sinks[own], top, 0, (share * total - 1) * dots)
    for col in tile.at_least_once(0, products.cols, tiling.keys):
        x = group.hold(group.load(products[own], top, col, shape))
        found = group.hold(powers.weights(walk.scores(x, first_key + col), state.origin) * share)
        if gradients is not None:
            slopes = found * (group.load(gradients.by_weights[own], top, col, shape) - dots)
            tile.store(gradients.by_products[own], top, col, head.through_cap(slopes, x, False) * call.scale)
        tile.store(weights[own], top, col, found)


@tile.kernel
def mend(call: Attention) -> None:
    """Works out again the results that a hidden value has spoilt."""
    head, row, col = call.head(), tile.group_id(2) * CHECKED[0], tile.group_id(3) * CHECKED[1]
    Repairs(head, col, CHECKED[1]).store(row, 0, tile.load(head.out, row, col, CHECKED).astype("float32"))
