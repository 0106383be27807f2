"""Attention on a GPU. Each sub-group keeps its queries' results in registers, and the scores never leave them."""

from xetile import tile
from xetile.group.attention import Attention
from xetile.targets.attention.blocks import Tiling, answers, repair

TEAM = 8  # sub-groups that read the same keys


def launch(call: Attention, tiling: Tiling) -> None:
    batch, heads, queries, width = call.out.shape
    team = min(TEAM, tile.target_of(call.q).max_sub_groups, tile.cdiv(queries, tiling.queries))
    grid = batch, heads, tile.cdiv(queries, team * tiling.queries), tile.cdiv(width, tiling.width)
    attend[grid](call, tiling, sub_groups=team)


@tile.kernel
def attend(call: Attention, tiling: Tiling) -> None:
    row = (tile.group_id(2) * tile.num_sub_groups() + tile.sub_group_id()) * tiling.queries
    head, col = call.head(), tile.group_id(3) * tiling.width
    x = answers(head, row, col, tiling, False)
    tile.store(head.out, row, col, x)
    repair(head, x, row, col)
