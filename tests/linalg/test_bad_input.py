"""Each refusal names the argument and the mend, and comes before any launch."""

import dpctl
import dpnp
import numpy as np
import pytest
from dpnp.exceptions import ExecutionPlacementError
from numpy.exceptions import AxisError

import xetile as xt
from xetile.core import SIZE_LIMIT


def ones(*shape, dtype="f4", **place):
    return dpnp.ones(shape, dtype=dtype, **place)


def strided(shape, strides):
    """Writable, unlike a broadcast."""
    return dpnp.tensor.usm_ndarray(shape, "f4", strides, ones(64).get_array())


def read_only():
    x = ones(3, 5)
    x.flags.writable = False
    return x


@pytest.fixture
def refused(launches):
    def check(function, error, message, a=None, b=None, **options):
        a, b = ones(3, 4) if a is None else a, ones(4, 5) if b is None else b
        out = options.setdefault("out", ones(3, 5))
        launches()
        for _ in range(2):
            with pytest.raises(error, match=message):
                function(a, b, **options)
        assert not launches()
        assert not isinstance(out, dpnp.ndarray) or (out.asnumpy() == 1).all()

    return check


EITHER = [
    (ValueError, r"\(3, 4\) has 4 columns.*\(5, 4\) has 5 rows.*transposed", lambda: {"b": ones(5, 4)}),
    (ValueError, "4 columns.*5 rows", lambda: {"a": ones(4), "b": ones(5)}),
    (ValueError, r"\(2,\).*\(3,\), do not broadcast", lambda: {"a": ones(2, 3, 4), "b": ones(3, 4, 5)}),
    (ValueError, "(a|x1) is 0-dimensional", lambda: {"a": ones()}),
    (TypeError, r"(a|x1) on the host", lambda: {"a": np.ones((3, 4))}),
    (TypeError, r"(b|x2) is a list.*xt.asarray", lambda: {"b": [[1.0] * 5] * 4}),
    (TypeError, "(b|x2) is a float", lambda: {"b": 2.0}),
    (ValueError, "different SYCL queues.*sycl_queue=", lambda: {"b": ones(4, 5, sycl_queue=dpctl.SyclQueue())}),
    (ExecutionPlacementError, "out and .* different", lambda: {"out": ones(3, 5, sycl_queue=dpctl.SyclQueue())}),
    (ValueError, r"out has shape \(5, 3\).*\(3, 5\)", lambda: {"out": ones(5, 3)}),
    (ValueError, "out has shape", lambda: {"out": ones(1, 3, 5)}),
    (TypeError, "out is on the host", lambda: {"out": np.ones((3, 5))}),
    (TypeError, "out is a tuple", lambda: {"out": (ones(3, 5),)}),
    (ValueError, "out is read-only", lambda: {"out": read_only()}),
    (ValueError, "elements of out share memory", lambda: {"out": strided((3, 5), (0, 1))}),
    (ValueError, "elements of out share memory", lambda: {"out": strided((3, 5), (2, 1))}),
    (TypeError, "complex64", lambda: {"a": ones(3, 4, dtype="c8")}),
    (
        ValueError,
        "K is 2,147,483,648.*split",
        lambda: {"a": strided((3, 2**31), (0, 0)), "b": strided((2**31, 5), (0, 0))},
    ),
    (ValueError, "M is .* beyond the limit", lambda: {"a": strided((SIZE_LIMIT + 1, 4), (0, 0)), "out": None}),
    (ValueError, "the batch is .* beyond", lambda: {"a": strided((2**20, 2**20, 3, 4), (0,) * 4), "out": None}),
]


@pytest.mark.parametrize("function", ["matmul", "gemm", "plan_gemm"])
@pytest.mark.parametrize(("error", "message", "arguments"), EITHER)
def test_arrays(refused, function, error, message, arguments):
    refused(getattr(xt, function), error, message, **arguments())


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "casting is 'x'; use one of", {"casting": "x"}),
        (TypeError, "cannot cast x1 from float32 to int32", {"dtype": "i4"}),
        (TypeError, "cannot cast the product from float64 to float32", {"dtype": "f8", "casting": "safe"}),
        (TypeError, "dtype: 'U3' is not a supported type", {"dtype": "U3"}),
        (TypeError, "dtype: .* is not a supported type", {"dtype": np.longdouble}),
        (ValueError, "order is 'Z'", {"order": "Z"}),
        (ValueError, "order is ''", {"order": ""}),
        (TypeError, "order is 1", {"order": 1}),
        (NotImplementedError, "subok", {"subok": False}),
        (NotImplementedError, "signature", {"signature": "ff->f"}),
        (TypeError, "use axes", {"axis": 0}),
        (TypeError, "axes is a tuple", {"axes": ((0, 1),) * 3}),
        (ValueError, "axes has 2 items", {"axes": [(0, 1)] * 2}),
        (TypeError, r"axes\[1\] is a list", {"axes": [(0, 1), [0, 1], (0, 1)]}),
        (TypeError, r"axes\[1\] is \(0.0, 1\)", {"axes": [(0, 1), (0.0, 1), (0, 1)]}),
        (AxisError, r"axes\[2\] is \(0,\)", {"axes": [(0, 1), (0, 1), (0,)]}),
        (AxisError, r"axes\[0\]: axis 2 is out of bounds", {"axes": [(0, 2), (0, 1), (0, 1)]}),
        (ValueError, r"repeated axis in `axes\[0\]`", {"axes": [(0, 0), (0, 1), (0, 1)]}),
        (ValueError, "out has shape", {"axes": [(0, 1), (0, 1), (1, 0)]}),
    ],
)
def test_options_of_matmul(refused, error, message, options):
    refused(xt.matmul, error, message, **options)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "alpha is a str", lambda: {"alpha": "2"}),
        (TypeError, "alpha is a dpnp_array.*ep.scale", lambda: {"alpha": ones()}),
        (TypeError, "alpha is complex", lambda: {"alpha": 1j}),
        (ValueError, "alpha is too large", lambda: {"alpha": 10**400}),
        (TypeError, "beta is a NoneType", lambda: {"c": ones(3, 5), "beta": None}),
        (ValueError, r"c has shape \(3,\).*such as \(5,\)", lambda: {"c": ones(3)}),
        (TypeError, "c is on the host", lambda: {"c": np.ones((3, 5))}),
        (TypeError, "c is complex64", lambda: {"c": ones(3, 5, dtype="c8")}),
        (ValueError, "c and a are on different", lambda: {"c": ones(3, 5, sycl_queue=dpctl.SyclQueue())}),
        (TypeError, "out is float32, but out_dtype is float64", lambda: {"out_dtype": "f8"}),
        (TypeError, "out_dtype: .* not a supported type", lambda: {"out_dtype": object}),
        (ValueError, "precision is 'high'", lambda: {"precision": "high"}),
    ],
)
def test_options_of_gemm(refused, error, message, options):
    refused(xt.gemm, error, message, **options())


def test_a_plan_refuses_other_operands(refused):
    plan = xt.plan_gemm(ones(3, 4), ones(4, 5))
    refused(plan, ValueError, "the plan is for float32 of shape", a=ones(3, 4, dtype="f2"))
    refused(plan, ValueError, "make another plan", a=ones(3, 2), b=ones(2, 5))


def test_a_limit_comes_before_the_allocation(refused):
    a = strided((2**40, 4), (0, 0))
    refused(xt.matmul, ValueError, "M is .* beyond the limit", a=a, out=None, axes=[(0, 1), (0, 1), (1, 0)])


def test_a_failed_allocation_leaves_the_process_usable(refused):
    a, b = strided((2**22, 4), (0, 0)), strided((4, 2**22), (0, 0))
    refused(xt.matmul, MemoryError, "cannot allocate 70,368,744,177,664 bytes.*split", a=a, b=b, out=None)
    assert (xt.matmul(ones(3, 4), ones(4, 5)).asnumpy() == 4).all()
