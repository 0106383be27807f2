"""Bad input names the operation at fault, and writes nothing."""

from pathlib import Path

import numpy as np
import pytest

import xetile as xt
from xetile import epilogue as ep


def ones(*shape, dtype="f4"):
    return xt.asarray(np.ones(shape, dtype))


@pytest.mark.parametrize(
    ("chain", "error", "message"),
    [
        (
            lambda _: [ep.relu(), ep.bias(ones(2))],
            ValueError,
            r"epilogue\[1\], ep.bias: vector has shape \(2,\).*\(4,\)",
        ),
        (lambda _: ep.scale(1, ones(4), by="row"), ValueError, r"ep.scale: offset .* by row .* such as \(2,\)"),
        (lambda _: ep.residual(ones(3, 2, 4)), ValueError, "ep.residual: other has shape"),
        (lambda _: ep.apply(np.add, ones(3)), ValueError, r"ep.apply: operands\[0\] has shape"),
        (lambda _: ep.apply(np.add, [1]), TypeError, r"ep.apply: operands\[0\] is a list"),
        (lambda _: ep.apply(3), TypeError, "ep.apply: function"),
        (lambda _: ep.bias([1]), TypeError, "ep.bias: vector is a list.*xt.asarray"),
        (lambda _: ep.bias(1, by="rows"), ValueError, "ep.bias: by is 'rows'"),
        (lambda _: ep.scale(1j), TypeError, "ep.scale: factor is a complex number"),
        (lambda _: ep.scale(10**400), ValueError, "ep.scale: factor is too large"),
        (lambda _: ep.multiply(ones(4, dtype="c8")), TypeError, "ep.multiply: other is complex64"),
        (lambda _: ep.gelu("erf"), ValueError, "ep.gelu: approximate"),
        (lambda _: ep.gelu(derivative=ones(4)), ValueError, "ep.gelu: derivative has shape"),
        (lambda _: ep.gelu(derivative=ones(2, 4, dtype="i4")), TypeError, "ep.gelu: derivative is int32"),
        (lambda out: ep.gelu(derivative=out), ValueError, "ep.gelu: derivative .* overlaps"),
        (lambda out: ep.dropout(0.5, mask_out=out[::-1]), ValueError, "ep.dropout: mask_out .* overlaps"),
        (lambda _: ep.dropout(1), ValueError, "ep.dropout: probability"),
        (lambda _: ep.dropout(np.nan), ValueError, "ep.dropout: probability"),
        (lambda _: ep.dropout(0.5, seed=-1), ValueError, "ep.dropout: seed"),
        (lambda _: ep.dropout(0.5, seed=1, mask=ones(4)), ValueError, "ep.dropout: a given mask"),
        (lambda _: ep.dropout(0.5, mask=ones(4, dtype="c8")), TypeError, "ep.dropout: mask is complex64"),
        (lambda _: ep.apply(lambda x: x * 2j), TypeError, "ep.apply: its 2j is a complex number"),
        (lambda _: ep.requantize("int16"), TypeError, "ep.requantize: dtype is int16"),
        (lambda _: [ep.relu], TypeError, r"epilogue\[0\] is a function.*call it"),
        (lambda _: "relu", TypeError, r"epilogue\[0\] is a str"),
    ],
)
def test_a_bad_operation(chain, error, message):
    out = ones(2, 4)
    with pytest.raises(error, match=message):
        xt.gemm(ones(2, 3), ones(3, 4), epilogue=chain(out), out=out)
    assert (xt.asnumpy(out) == 1).all()


@pytest.mark.sycl
def test_operations_that_do_not_suit_the_call(emulate):
    a, z = ones(2, 2), ones(2, 2, dtype="c8")
    for operation in ep.relu(), ep.maximum(1.0), ep.gelu():
        with pytest.raises(TypeError, match=f"{operation!r}, needs a real product"):
            xt.gemm(z, z, epilogue=operation)
    with pytest.raises(ValueError, match="ep.bias: vector is by row, but .* no rows"):
        xt.gemm(a[0], a, epilogue=ep.bias(a[0], by="row"))
    with pytest.raises(ValueError, match="both given"):
        xt.gemm(a, a, epilogue=ep.relu(), tune={"epilogue_policy": ep.relu()})
    doubles = ones(2, dtype="f8")
    emulate("dg2")
    with pytest.raises(TypeError, match="ep.bias: vector needs float64.*fp64"):
        xt.gemm(a, a, epilogue=ep.bias(doubles))


def test_the_page_lists_every_operation():
    page = (Path(__file__).parents[2] / "docs/epilogues.md").read_text()
    assert [name for name in ep.__all__ if name.islower() and f"`{name}(" not in page] == []
