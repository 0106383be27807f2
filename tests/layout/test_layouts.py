import json
from pathlib import Path

import numpy as np
import pytest

from xetile import layout as ly

Volta, ColumnVolta = ly.RowMajorVoltaTensorOpMultiplicandCrosswise, ly.ColumnMajorVoltaTensorOpMultiplicandCrosswise
ORACLE = json.loads((Path(__file__).parents[1] / "data/volta_crosswise.json").read_text())
EXTENT = 48, 32


@pytest.mark.parametrize("case", ORACLE["cases"], ids=lambda x: f"{x['rows']}x{x['columns']}-{x['stride']}")
def test_volta_equals_the_oracle(case):
    extent, sizes = (case["rows"], case["columns"]), (ORACLE["element_size"], ORACLE["kblock"])
    layout = Volta.packed(*sizes, extent) if case["packed"] else Volta(*sizes, case["stride"])
    assert (layout.stride, layout.capacity(extent)) == (case["stride"], case["capacity"])
    assert [[layout((i, j)) for j in range(extent[1])] for i in range(extent[0])] == case["offsets"]
    assert layout.descriptor(extent).offsets().tolist() == case["offsets"]
    assert ColumnVolta(*sizes, case["stride"]).descriptor(extent[::-1]).offsets().T.tolist() == case["offsets"]


def test_volta_constants():
    layout = Volta(16, 32)
    assert (layout.rank, layout.stride_rank, layout.access_size, layout.elements_per_access) == (2, 1, 64, 4)
    assert layout.stride == 0 and layout != ColumnVolta(16, 32)


@pytest.mark.parametrize(
    "layout",
    [
        ly.RowMajor.packed(EXTENT),
        ly.ColumnMajor.packed(EXTENT),
        *(ly.Vnni.packed(bits, EXTENT) for bits in (4, 8, 16, 32)),
        ly.XorSwizzle.packed(4, 8, EXTENT),
        ly.XorSwizzle.packed(2, 4, EXTENT, rows_per_phase=2),
        *(kind.packed(bits, 32, EXTENT) for kind in (Volta, ColumnVolta) for bits in (4, 16, 64)),
    ],
    ids=repr,
)
def test_packed_layouts_are_bijections_with_an_inverse(layout):
    coords = np.indices(EXTENT)
    offsets = layout(tuple(coords))
    np.testing.assert_array_equal(np.sort(offsets, axis=None), np.arange(layout.capacity(EXTENT)))
    np.testing.assert_array_equal(layout.inverse(offsets), coords)
    np.testing.assert_array_equal(layout.descriptor(EXTENT).offsets(), offsets)
    assert layout.inverse(layout((17, 9))) == (17, 9)


def test_drawings():
    assert ly.RowMajor(9).draw((2, 2)) == " 0  1\n 9 10"
    assert ly.ColumnMajor(2).draw((2, 2)) == "0 2\n1 3"
    assert ly.Vnni(16, 2).draw((4, 2)) == "0 2\n1 3\n4 6\n5 7"
    assert ly.XorSwizzle(2, 2, 4).draw((2, 4)) == "0 1 2 3\n6 7 4 5"


def test_bank_conflicts():
    column, row = [(i, 0) for i in range(16)], [(0, j) for j in range(16)]
    assert [ly.RowMajor(stride).bank_conflicts(column, 32) for stride in (16, 8, 17)] == [15, 7, 0]
    assert [ly.RowMajor(16).bank_conflicts(row, bits) for bits in (8, 32, 64)] == [0, 0, 1]
    assert ly.RowMajor(16).bank_conflicts(column, 32, banks=32) == 7
    assert ly.XorSwizzle(1, 16, 16).bank_conflicts(column, 32) == ly.Vnni(16, 16).bank_conflicts(row) == 0


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: Volta(16, 32, 16)(3), TypeError),
        (lambda: Volta(16, 32, 16)((1.5, 0)), TypeError),
        (lambda: Volta(16, 32, 16)((-1, 0)), ValueError),
        (lambda: Volta(24, 32, 16), ValueError),
        (lambda: Volta(16, 32, -16), ValueError),
        (lambda: Volta(16, 32).inverse(0), ValueError),
        (lambda: Volta(16, 32, 8).inverse(0), ValueError),
        (lambda: ly.Vnni(64, 4), ValueError),
        (lambda: ly.XorSwizzle(2, 3, 6), ValueError),
        (lambda: ly.XorSwizzle(2, 4, 12), ValueError),
        (lambda: ly.RowMajor(4).bank_conflicts([(0, 0)]), (TypeError, ValueError)),
    ],
)
def test_refusals(call, error):
    with pytest.raises(error):
        call()
