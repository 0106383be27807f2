"""From a device to its target, with stand-in records. Kernels that these plan run on the CPU device, emulated."""

from dataclasses import replace

import dpctl
import numpy as np
import pytest
from support import bf16, check_gemm

import xetile as xt
from xetile.base.dtypes import float32
from xetile.cli.compile import schedule_for
from xetile.core import ENTRY, ROW_MAJOR, Machine, Workload
from xetile.core.constants import Pace
from xetile.linalg.planning import schedule as planning
from xetile.runtime.sycl import device, discovery
from xetile.runtime.sycl.device import device_of
from xetile.runtime.sycl.discovery import DeviceRecord, machine_for, target_for
from xetile.targets.cpu import costs
from xetile.targets.xe.model import XeModel

AVX512 = {"avx2", "avx512f", "avx512bw"}


def gpu(pci_id, **facts):
    return DeviceRecord(
        **{"name": "stand-in", "driver": "0", "is_gpu": True, "compute_units": 512, "pci_id": pci_id} | facts
    )


@pytest.mark.parametrize(
    ("pci_id", "name", "features"),
    [
        (0x0BD5, "pvc", "xmx tf32 block_2d intel"),
        (0x0BD0, "pvc", "xmx block_2d intel"),
        (0x0BD4, "pvc", "block_2d intel"),
        (0xE20B, "bmg", "xmx tf32 block_2d intel"),
        (0x64A0, "bmg", "xmx tf32 block_2d intel"),
        (0xB080, "bmg", "xmx tf32 block_2d intel"),
        *((x, "bmg", "xmx tf32 block_2d intel") for x in (0xD740, 0xD74B, 0xD757, 0xD75F, 0x674C, 0x6750)),
        (0x56A0, "dg2", "xmx block_1d intel"),
        (0x7D51, "dg2", "xmx block_1d intel"),
        (0x7D55, "mtl", "intel"),
        (0x9A49, "mtl", ""),
        (0, "mtl", ""),
    ],
)
def test_a_driver_gets_only_built_ins_that_its_device_has(pci_id, name, features):
    target = target_for(gpu(pci_id))
    assert target.name == name
    assert {key for key in ("xmx", "tf32", "block_2d", "block_1d", "intel") if getattr(target, key)} == set(
        features.split()
    )
    problem = schedule_for("pvc", "tf32" if pci_id == 0x0BD0 else "bf16", 256, 256, 256).problem
    tune = {"sg_tile_shape": (8, 16), "wg_tile_shape": (16, 32)}
    spirv = planning.schedule(problem, tune, Machine(target, 4, 0, "stand-in")).launch.spirv()
    assert (b"matrix_mad" in spirv) == (target.xmx and pci_id != 0x0BD0)
    assert (b"2d_block" in spirv, b"split_barrier" in spirv) == (target.block_2d, target.block_2d)  # or it is staged
    assert ("256-GRF" in target.build_options) == target.intel


@pytest.mark.parametrize(("lanes", "warnings"), [(16, 1), (8, 0)])
def test_an_unknown_gpu_with_a_matrix_engine_gets_one_warning(stand_in, monkeypatch, recwarn, lanes, warnings):
    monkeypatch.setattr(discovery, "describe", lambda _: gpu(0xABCD, fewest_lanes=lanes))
    monkeypatch.setattr(discovery, "target_for", target_for)
    for queue in stand_in, dpctl.SyclQueue(stand_in.sycl_context, stand_in.sycl_device):
        assert not device_of(queue).machine.target.xmx
    assert ["PCI ID 0xabcd" in str(x.message) for x in recwarn] == [True] * warnings


@pytest.mark.parametrize("tune", [{}, {"global_kslicing_ratio": 3}, {"dispatch_policy": "stream_k"}], ids=str)
def test_a_long_product_is_planned_in_pieces_of_two_seconds(tune):
    assert not schedule_for("mtl", "fp32", 4096, 4096, 4096, tune=tune).launch.pieces
    assert not schedule_for("sm_90", "fp32", 1 << 16, 1 << 16, 1 << 16).launch.pieces
    schedule = schedule_for("mtl", "fp32", 30_000, 30_000, 30_000, tune=tune)
    whole, pieces = schedule.launch, schedule.launch.pieces
    assert whole.seconds > 14 and all(x.seconds <= 2 and x.key == whole.key for x in pieces)
    assert [x.arguments[1].first for x in pieces] + [whole.groups] == [0, *np.cumsum([x.groups for x in pieces])]
    assert f"in {len(pieces)} pieces" in schedule.summary({})


def test_a_gpus_own_limits_count():
    target = target_for(gpu(0x56A0, fp64=False, local_memory=32 << 10, max_work_group_size=256))
    assert (target.fp64, target.local_memory, target.max_sub_groups) == (False, 32 << 10, 32)
    assert (machine_for(gpu(0x56A0)).cores, machine_for(gpu(0x0BD5)).cores) == (32, 64)


@pytest.mark.parametrize(
    ("flags", "width", "dots"),
    [
        (set(), 8, ""),
        ({"avx2"}, 8, "int16"),
        (AVX512, 16, "int16"),
        (AVX512 | {"avx512_vnni", "avx512_bf16"}, 16, "int16 int8 bf16"),
    ],
)
def test_a_cpus_flags_choose_its_instructions(flags, width, dots):
    target = target_for(DeviceRecord("stand-in", "0", False, 2, pci_id=0x0BD5, cpu_flags=frozenset(flags)))
    assert (target.name, target.width, target.dots) == ("cpu", width, set(dots.split()))


@pytest.mark.parametrize(
    ("name", "m", "n", "tile"),
    [
        ("Intel(R) Xeon(R)", 1024, 1024, (6, 64)),
        ("Intel(R) Xeon(R)", 1024, 96, (12, 32)),
        ("Intel(R) Xeon(R)", 16, 1024, (8, 32)),
        ("AMD EPYC", 1024, 1024, (12, 32)),
    ],
)
def test_intel_cpus_take_the_wide_register_tile_where_it_is_filled(name, m, n, tile):
    target = target_for(DeviceRecord(name, "0", False, 2, cpu_flags=frozenset({"avx2", "avx512f", "avx512bw"})))
    work = Workload(1, m, n, 1024, (float32, float32), float32, (ROW_MAJOR,) * 3, fixed=True)
    assert costs.candidates(work, {}, target, Pace(2), 1 << 20)[0].sg_tile_shape == tile


def test_an_unknown_emulation_is_refused(monkeypatch):
    monkeypatch.setenv("XETILE_EMULATE", "volta")
    with pytest.raises(ValueError, match="XETILE_EMULATE='volta'.*pvc, bmg, dg2, mtl"):
        xt.gemm(*[xt.asarray(np.ones((2, 2)))] * 2)


@pytest.fixture
def stand_in(monkeypatch, tmp_path, request):
    """The CPU device poses as a Max GPU. Each test's own limits keep its kernels apart from the others'."""
    record = gpu(0x0BD5, local_memory=1024 * len(request.node.name))
    monkeypatch.setenv("XETILE_HOME", str(tmp_path))
    monkeypatch.setattr(discovery, "describe", lambda _: record)
    monkeypatch.setattr(discovery, "target_for", lambda _: replace(target_for(record), emulated=True))
    monkeypatch.setattr(device, "_devices", {})
    discovery.confirmed.cache_clear()
    device._recent_device.cache_clear()
    yield dpctl.SyclQueue("cpu")
    device._recent_device.cache_clear()
    discovery.confirmed.cache_clear()


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_device_that_passes_its_trial_keeps_the_fast_path(stand_in):
    assert device_of(stand_in).machine.target.xmx


def falls_back(queue, words):
    with pytest.warns(RuntimeWarning, match=words) as warned:
        check_gemm(20, 40, 48, bf16)
        check_gemm(20, 40, 64, bf16)
        target = device_of(queue).machine.target
    assert len(warned) == 1
    assert not (target.xmx or target.block_2d or target.intel)


@pytest.mark.slow
def test_a_wrong_answer_falls_back_with_one_warning(stand_in, monkeypatch):
    monkeypatch.setattr(XeModel, "dpas", lambda self, types, a, b, acc: acc)  # as the compiler does on the wrong device
    falls_back(stand_in, "came out wrong")


@pytest.mark.slow
def test_a_failed_build_falls_back(stand_in, monkeypatch):
    monkeypatch.setattr(XeModel, "dpas", XeModel.__base__.dpas)  # a name that the CPU's driver does not know
    falls_back(stand_in, "do not work on stand-in")


@pytest.mark.slow
def test_a_kernel_that_the_driver_cannot_make_is_not_launched(stand_in, monkeypatch):
    """dpctl then gives a null reference, as it does for a name that the module lacks."""
    build = device.SyclDevice.build

    def old_compiler(self, launch):
        monkeypatch.setattr("xetile.runtime.sycl.launching.ENTRY", "absent" if launch.target.block_2d else ENTRY)
        return build(self, launch)

    monkeypatch.setattr(device.SyclDevice, "build", old_compiler)
    falls_back(stand_in, "cannot make the kernel.*1.0.17193")


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_dry_run_forgives_a_wrong_answer(stand_in, monkeypatch):
    monkeypatch.setenv("XETILE_DRY_RUN", "1")
    monkeypatch.setattr(XeModel, "dpas", lambda self, types, a, b, acc: acc)
    assert device_of(stand_in).machine.target.xmx
