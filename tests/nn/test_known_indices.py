"""Positions, lengths and pages that the host knows are refused if they lie outside, before anything is written."""

import numpy as np
import pytest

import xetile as xt
from xetile import nn

LISTS, HOST_ARRAYS = (xt.asarray, lambda x: x), (lambda x: x, np.array)  # what makes the floats, and the integers
HOMES = [pytest.param(*LISTS, id="lists"), pytest.param(*HOST_ARRAYS, id="NumPy", marks=pytest.mark.sycl)]
at_home = pytest.mark.parametrize(("floats", "integers"), HOMES)


def ones(*shape):
    return np.ones(shape, "f4")


@at_home
@pytest.mark.parametrize(
    ("positions", "table", "message"),
    [
        ([[0, 8]], None, "positions has 8, past the end of k_cache, which has room for 8"),
        ([[0, 2**40]], None, "positions has 1099511627776"),
        ([[0, 16]], [[0, 0]], "positions has 16, past the end of block_table, which has room for 16"),
        ([[0, 8]], [[0, 1]], "block_table has page 1, but the cache has pages 0 to 0"),
        ([[0, 8]], [[0, -1]], "block_table has page -1"),
    ],
)
def test_no_token_is_lost(floats, integers, positions, table, message):
    new, caches = floats(ones(1, 1, 2, 4)), [floats(0 * ones(1, 1, 8, 4)) for _ in "kv"]
    with pytest.raises(ValueError, match=message):
        nn.write_cache(new, new, *caches, integers(positions), block_table=table and integers(table))
    assert not any(xt.asnumpy(cache).any() for cache in caches)


@at_home
def test_padding_and_unused_pages_may_have_any_number(floats, integers):
    new, caches = floats(ones(1, 1, 2, 4)), [floats(0 * ones(1, 1, 8, 4)) for _ in "kv"]
    table = integers([[-1, 0, 99]])
    nn.write_cache(new, new, *caches, integers([[-1, 15]]), block_table=table)
    got = nn.attention(new[:, :, :1], *caches, lengths=integers([16]), block_table=table, window=8, scale=0.0)
    np.testing.assert_allclose(xt.asnumpy(got), 1 / 8)
    with pytest.raises(ValueError, match="block_table has page -1"):
        nn.attention(new[:, :, :1], *caches, lengths=integers([16]), block_table=table, window=9)


@at_home
def test_rope_past_its_tables(floats, integers):
    x, table = floats(ones(1, 1, 2, 4)), floats(ones(8, 2))
    with pytest.raises(ValueError, match="positions has 8, past the end of cos and sin, which has room for 8"):
        nn.rope(x, table, table, positions=integers([[0, 8]]))
    assert xt.asnumpy(nn.rope(x, table, table, positions=integers([[7, -1]])))[0, 0, :, -1].tolist() == [2, 0]


@at_home
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [9]}, "lengths has 9, but a request has room for 8 keys"),
        ({"lengths": [-1]}, "lengths has -1"),
        ({"lengths": [17], "block_table": [[0, 0]]}, "lengths has 17, but a request has room for 16 keys"),
        ({"lengths": [9], "block_table": [[0, 1]]}, "block_table has page 1"),
        ({"block_table": [[0, -1]]}, "block_table has page -1"),
    ],
)
def test_attention_past_its_keys(floats, integers, options, message):
    x = floats(ones(1, 1, 8, 4))
    with pytest.raises(ValueError, match=message):
        nn.attention(x, x, x, **{name: integers(values) for name, values in options.items()})


def test_a_known_table_beside_integers_on_the_device():
    x, caches = xt.asarray(ones(1, 1, 1, 4)), [xt.zeros((1, 1, 8, 4)) for _ in "kv"]
    with pytest.raises(ValueError, match="block_table has page 1"):
        nn.attention(x, *caches, lengths=xt.asarray([9]), block_table=[[0, 1]])
    with pytest.raises(ValueError, match="block_table has page 1"):
        nn.write_cache(x, x, *caches, xt.asarray([[8]]), block_table=[[0, 1]])


@pytest.mark.sycl
def test_too_many_keys():
    q, long, page = ones(1, 1, 1, 4), *(np.broadcast_to(ones(4), (1, 1, keys, 4)) for keys in (2**31, 2**20))
    with pytest.raises(ValueError, match="k has room for 2,147,483,648 keys in a request, beyond the limit.*part of k"):
        nn.attention(q, long, long)
    with pytest.raises(ValueError, match="block_table and k have room for 2,147,483,648 keys.*part of block_table"):
        nn.attention(q, page, page, block_table=[[0] * 2**11])


@pytest.mark.parametrize(
    "options",
    [
        {"padding": 10**6},
        {"padding": 2**30},
        {"padding": 2**30, "stride": 2**30},
        {"padding": "same", "dilation": 2**30},
    ],
    ids=str,
)
def test_a_huge_padding(options):
    with pytest.raises(ValueError, match="padding of .* makes x's images .*; use less padding"):
        nn.conv2d(xt.zeros((1, 4, 4, 8)), xt.zeros((8, 3, 3, 8)), **options)


def test_a_wide_padding_that_the_stride_steps_over():
    got = nn.conv2d(xt.asarray(ones(1, 3, 3, 8)), xt.asarray(ones(8, 3, 3, 8)), stride=2**28, padding=(0, 2**28))
    assert xt.asnumpy(got)[0, 0, :, 0].tolist() == [0, 72, 0]
