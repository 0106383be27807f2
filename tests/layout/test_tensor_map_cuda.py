"""`to_cuda`: against a stand-in for the driver's functions, and against the driver where there is a card."""

import subprocess
import sys
from pathlib import Path

import pytest

from xetile.layout.tensor_map import TensorMapError, encode_im2col, encode_tiled

VECTOR = encode_tiled(data_type="tfloat32", global_address=256, global_dim=[99], box_dim=[8], swizzle="64B")
IMAGES = encode_im2col(
    data_type="bfloat16",
    global_address=512,
    global_dim=[8, 5, 6, 2],
    global_strides=[16, 80, 480],
    lower_corner=[-1, -2],
    upper_corner=[0, 1],
    channels_per_pixel=8,
    pixels_per_column=7,
    element_strides=[1, 2, 3, 1],
    l2_promotion="256B",
    oob_fill="nan",
)


@pytest.fixture
def driver():
    return pytest.importorskip("cuda.bindings.driver")


@pytest.fixture
def calls(driver, monkeypatch):
    """What reaches a driver that has no current context and agrees to everything."""
    log = {}

    def plain(x):
        return [int(item) for item in x] if isinstance(x, list) else getattr(x, "name", x)

    def stand_in(name, *results):
        def call(*arguments):
            log[name] = [plain(x) for x in arguments]
            return driver.CUresult.CUDA_SUCCESS, *results

        monkeypatch.setattr(driver, name, call)

    for name in "cuInit", "cuCtxPushCurrent", "cuDevicePrimaryCtxRelease":
        stand_in(name)
    for name in "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPopCurrent":
        stand_in(name, 1)
    stand_in("cuCtxGetCurrent", driver.CUcontext(0))
    stand_in("cuTensorMapEncodeTiled", "tiled")
    stand_in("cuTensorMapEncodeIm2col", "im2col")
    return log


def test_the_driver_gets_the_same_map(calls):
    assert (VECTOR.to_cuda(), IMAGES.to_cuda(4096)) == ("tiled", "im2col")
    assert calls["cuTensorMapEncodeTiled"] == [
        "CU_TENSOR_MAP_DATA_TYPE_TFLOAT32", 1, 256, [99], [0], [8], [1], "CU_TENSOR_MAP_INTERLEAVE_NONE",
        "CU_TENSOR_MAP_SWIZZLE_64B", "CU_TENSOR_MAP_L2_PROMOTION_NONE", "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE",
    ]  # fmt: skip
    assert calls["cuTensorMapEncodeIm2col"] == [
        "CU_TENSOR_MAP_DATA_TYPE_BFLOAT16", 4, 4096, [8, 5, 6, 2], [16, 80, 480], [-1, -2], [0, 1], 8, 7, [1, 2, 3, 1],
        "CU_TENSOR_MAP_INTERLEAVE_NONE", "CU_TENSOR_MAP_SWIZZLE_NONE", "CU_TENSOR_MAP_L2_PROMOTION_L2_256B",
        "CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA",
    ]  # fmt: skip
    assert {"cuCtxPopCurrent", "cuDevicePrimaryCtxRelease"} <= calls.keys()


def test_a_failure_of_the_driver_is_named(driver, calls, monkeypatch):
    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", lambda *_: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED, None))
    with pytest.raises(RuntimeError, match="sm_90.*cuTensorMapEncodeTiled returned CUDA_ERROR_NOT_SUPPORTED"):
        VECTOR.to_cuda()
    assert "cuDevicePrimaryCtxRelease" in calls


def test_the_cuda_address_is_checked():
    with pytest.raises(TensorMapError, match="address_alignment"):
        VECTOR.to_cuda(4100)


def test_without_the_bindings_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(ImportError, match=r"xetile\[cuda\]"):
        VECTOR.to_cuda()


def test_a_card_encodes_every_recorded_case(driver):
    try:
        VECTOR.to_cuda()
    except RuntimeError as error:
        if "CUDA_ERROR_INVALID_VALUE" in str(error):
            raise
        pytest.skip("there is no NVIDIA card of sm_90 or later")
    subprocess.run([sys.executable, Path(__file__).parents[2] / "tools/check-cuda-maps"], check=True)
