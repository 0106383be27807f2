"""The pure geometry. Its file is run by itself, because importing the package would start MPI in this process."""

import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xetile

geometry = SimpleNamespace(**runpy.run_path(str(Path(xetile.__file__).parent / "distributed" / "partition.py")))
sizes, widths, sides = st.integers(0, 30), st.integers(1, 9), st.integers(1, 5)


def bounds(size):
    return st.lists(st.integers(0, size), max_size=4).map(lambda cuts: (0, *sorted(cuts), size))


def indices(spans):
    return [i for span in spans for i in range(span.start, span.stop)]


@given(st.tuples(sizes, sizes), st.tuples(sides, sides))
def test_blocks_cover_the_matrix_as_array_split_does(shape, grid):
    x, partition = np.arange(shape[0] * shape[1]).reshape(shape), geometry.Partition.of_shape(shape, grid)
    blocks = [block for rows in np.array_split(x, grid[0]) for block in np.array_split(rows, grid[1], axis=1)]
    assert all(np.array_equal(x[partition.block(rank)], block) for rank, block in enumerate(blocks))
    assert geometry.Partition.of_blocks([block.shape for block in blocks], grid) == partition


@given(sizes.flatmap(lambda size: st.tuples(bounds(size), bounds(size))), widths)
def test_panels_cover_k_once_and_lie_in_one_block_of_each_operand(pair, most):
    left, right = geometry.panels(pair[0], most, pair[1]), geometry.panels(pair[1], most, pair[0])
    assert [x.span for x in left] == [x.span for x in right]
    assert left and indices(x.span for x in left) == list(range(pair[0][-1]))
    for cuts, panels in zip(pair, (left, right), strict=True):
        for owner, span, inside in panels:
            assert span.stop - span.start <= most
            assert indices([geometry.part(cuts, owner)])[inside] == indices([span])


@given(sizes.flatmap(bounds), widths)
def test_each_strip_visits_every_rank_and_ends_at_its_owner(cuts, most):
    ranks = len(cuts) - 1
    rings = [geometry.ring(cuts, most, rank) for rank in range(ranks)]
    assert len(set(map(len, rings))) == 1
    for rank, ring in enumerate(rings):
        assert indices(span for span, hops in ring if hops == ranks - 1) == indices([geometry.part(cuts, rank)])
        for turn, (span, hops) in enumerate(ring):
            assert span.stop - span.start <= most
            assert hops == 0 or rings[rank - 1][turn - 2] == (span, hops - 1)


def test_grids():
    assert [geometry.grid_for(ranks, None) for ranks in (1, 2, 7, 12, 1024)] == [
        (1, 1),
        (1, 2),
        (1, 7),
        (3, 4),
        (32, 32),
    ]
    assert [geometry.grid_for(6, grid) for grid in ((-1, 1), (2, -1), [3, 2])] == [(6, 1), (2, 3), (3, 2)]
    for grid in (4, -1), (-2, -3), (7, -1), *itertools.product((-1, 0), repeat=2):
        with pytest.raises(ValueError, match="does not hold 6 ranks"):
            geometry.grid_for(6, grid)
    for grid in 6, (6,), (2.0, 3), "23":
        with pytest.raises(TypeError, match="not two integers"):
            geometry.grid_for(6, grid)
