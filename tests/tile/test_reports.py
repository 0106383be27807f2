"""`tile.print` and `tile.check`."""

import numpy as np
import pytest
from support import bf16, random

import xetile as xt
from xetile import tile

everywhere = pytest.mark.parametrize(
    "target", ["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("pvc", "dg2"))]
)


@everywhere
def test_values_are_printed_as_numpy_prints_them_in_the_order_of_the_grid(emulate, target, capsys):
    @tile.kernel(sub_groups=2)
    def show(x, half, n):
        i, j = tile.group_id(), tile.sub_group_id()
        for trip in range(n):
            tile.print('%s {0} "', (i, j), trip, i > 0, i.astype("i8") << 40)
        if i == 1 and j == 1:
            tile.print(
                tile.load(x, 0, 0, (3, 19)), tile.load(half, 0, 0, (1, 3)), tile.load(x, 0, 0, (1, 2)) > 0, sep="|"
            )
            tile.print(x.advance(1, 2), end="!")

    emulate(target)
    x, half = random((3, 19), "i1"), random((1, 3), bf16)
    show[2](xt.asarray(x), xt.asarray(half), 2)
    lines = [f'%s {{0}} " ({i}, {j}) {k} {i > 0} {i << 40}\n' for i in (0, 1) for j in (0, 1) for k in (0, 1)]
    matrix = "Descriptor(dtype=int8, shape=(3, 19), row_stride=19, col_stride=1, row_offset=1, col_offset=2)!"
    assert capsys.readouterr().out == "".join(lines) + f"{x}|{half.astype('f4')}|{x[:1, :2] > 0}\n" + matrix


def test_too_much_output_is_cut_and_a_check_is_still_heard(capsys):
    @tile.kernel
    def flood(x, n):
        for i in range(n):
            tile.print(tile.full((1, 1), i, "f4"), tile.zeros((1, 2000)))
        tile.check(n < 0, "the end")

    with pytest.raises(tile.CheckError, match="the end"):
        flood[1](xt.zeros(1, "f4"), 700)
    *lines, last = capsys.readouterr().out.splitlines()
    assert "left out, after 4 MiB" in last and 500 < len(lines) < 700 and lines[-1].startswith(f"[[{len(lines) - 1}.]]")


@tile.kernel
def guarded(x, out, checking: tile.Constant):
    y = tile.load(x, tile.group_id(0), 20 * tile.group_id(1), (1, 20))
    if not checking or tile.check(y >= 0, "x must not be {negative}"):
        tile.store(out, tile.group_id(0), 20 * tile.group_id(1), y + 1)


@everywhere
def test_a_failed_check_names_its_line_and_place_and_spoils_no_later_launch(emulate, target):
    emulate(target)
    x, out = np.zeros((3, 40), "f4"), xt.zeros((3, 40), "f4")
    x[2, 39] = -1
    with pytest.raises(
        tile.CheckError, match=r'guarded: x must not be {negative}\n.*test_reports.py", line .*\[2, 1\]'
    ):
        guarded[3, 2](xt.asarray(x), out, True)
    assert xt.asnumpy(out).sum() == 100
    guarded[3, 2](xt.asarray(abs(x)), out, True)
    assert xt.asnumpy(out).sum() == 121


@pytest.mark.sycl
def test_only_a_form_that_checks_has_a_log_and_it_compiles_for_every_target():
    x = np.zeros((3, 40), "f4")
    for target in "pvc", "sm_90":
        with xt.compiling_for(target) as kernels:
            guarded[1, 1](x - 1, x, True)
            guarded[1, 1](x - 1, x, False)
        assert len(kernels[0].code) > len(kernels[1].code)
    assert b"atom" in kernels[0].code and b"atom" not in kernels[1].code


def test_pythons_print_gives_a_line_for_a_descriptor(capsys):
    @tile.kernel
    def show(x):
        print(x, x.T, x.base)

    show[1](xt.zeros((2, 3), "f4"))
    first, second = (f"<a {order}-major descriptor of float32, with 2 axes>" for order in ("row", "column"))
    assert capsys.readouterr().out == f"{first} {second} <a pointer to float32>\n"


@pytest.mark.parametrize(
    ("arguments", "words"), [((True, 3), "message is a int"), (("yes", "no"), "condition is a str")]
)
def test_a_check_needs_a_condition_and_a_text(arguments, words):
    with pytest.raises(tile.KernelError, match=words):
        tile.kernel(lambda x: tile.check(*arguments))[1](xt.zeros(1, "f4"))
