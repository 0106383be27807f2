"""What can be known of sm_90's kernels with no card: their PTX, and what ptxas makes of it."""

import itertools
import re

import numpy as np
import pytest
from support import bf16

import xetile as xt
from xetile import epilogue as ep
from xetile import nn, tile
from xetile.cli.bench.written import in_tile
from xetile.cli.compile import LAYOUTS, schedule_for
from xetile.cli.main import main
from xetile.linalg.planning import repacking
from xetile.nn import gradients
from xetile.targets.cuda.offline import Needs, assemble


def blank(*shape, dtype=bf16):
    return np.empty(shape, dtype)


def clean(code):
    report = assemble(code)
    assert (report.spill_size, report.stack_size) == (0, 0) and report.local_size <= 227 * 1024
    assert not re.search("warning|Performance Loss", report.log)  # such as a wgmma that cannot run beside the next
    ptx = code.decode()
    assert ptx.index("griddepcontrol.wait") < re.search(r"(ld|st|atom)\.global|cp\.async|\Z", ptx).start()
    return ptx


def compiled(call):
    with xt.compiling_for("sm_90") as kernels:
        call()
    assert kernels
    return "".join(clean(kernel.code) for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "dtype"), [(64, bf16), (128, bf16), (64, "f4")])
def test_attentions_gradients(depth, dtype):
    q = blank(2, 16, 2048, depth, dtype=dtype)
    with xt.compiling_for("sm_90") as kernels:
        nn.attention_backward(q, q, q, q[:, :4], q[:, :4], causal=True)
    reports = [assemble(kernel.code) for kernel in kernels]
    assert all(x.spill_size <= 128 and "Performance Loss" not in x.log for x in reports)
    assert any("wgmma.mma_async" in x.assembly for x in reports) == (dtype == bf16)


@pytest.mark.slow
def test_a_few_wide_rows_and_sliding_filters_spill_nothing():
    def calls():
        weights = xt.quantize(blank(4096, 4096, dtype="f4"), symmetric=False)
        for m in 1, 8:
            xt.gemm(a := blank(m, 4096, dtype="f4"), blank(4096, 4096, dtype="f4"))
            xt.gemm(a, weights)
        nn.conv2d(blank(8, 56, 56, 144), blank(144, 3, 3, 1), stride=2, padding=1, groups=144)
        nn.conv2d(blank(8, 224, 224, 3, dtype="f4"), blank(64, 7, 7, 3, dtype="f4"), stride=2, padding=3)

    assert "cp.async" not in compiled(calls)


@pytest.mark.parametrize(("groups", "most"), [(100, 1), (133, 2), (300, 3), (5, 4), (9999, 4)])
def test_few_work_groups_cannot_crowd_on_one_multiprocessor(groups, most):
    asked = Needs(local_bytes=50_000, warps=5, resident=4, cluster=1).spread(groups, cores=132)
    assert (228 << 10) // (asked + 1024) == most


@pytest.mark.slow
def test_the_kernels_of_training_and_of_a_search():
    x = blank(2048, 2048)
    assert "wgmma.mma_async" in compiled(lambda: gradients.group_products(x, x, blank(8, dtype="i4")))
    compiled(lambda: gradients.elementwise(x, ep.gelu_backward(x), x.dtype))
    compiled(lambda: xt.gemm(x[:1], xt.quantize(x, 4, 32, False, search=True)))


@pytest.mark.parametrize(("a", "b"), list(itertools.product(LAYOUTS, repeat=2)))
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "tf32", "fp32", "fp64", "int8", "uint8"])
def test_each_type_and_layout(dtype, a, b):
    options = {"layout_a": a, "layout_b": b, "tune": {"precision": "native"}}
    ptx = clean(schedule_for("sm_90", dtype, 4096, 4096, 4096, **options).launch.code())
    instruction = {"fp32": "fma.rn.f32", "fp64": "mma.sync"}.get(dtype, "wgmma.mma_async")
    assert instruction in ptx and "cp.async.bulk.tensor" in ptx and ("mma" in ptx) == (dtype != "fp32")


@pytest.mark.parametrize("dtype", ["bf16", "tf32", "int8"])
def test_operands_that_no_map_can_describe_are_repacked_or_loaded_by_warps(dtype, monkeypatch):
    plan = schedule_for("sm_90", dtype, 2047, 2047, 2047)
    assert plan.summary({}).count("repacked by a launch of its own, as a box copy needs") == 2
    assert "cp.async.bulk.tensor" in clean(plan.launch.code()) and all(clean(x.code()) for x in plan.launch.before)
    monkeypatch.setattr(repacking, "_is_cheaper", lambda *_: False)
    ptx = clean(schedule_for("sm_90", dtype, 2047, 2047, 2047).launch.code())
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" not in ptx


@pytest.mark.parametrize(
    "tune",
    [
        {"dispatch_policy": "stream_k"},
        {"global_kslicing_ratio": 4},
        {"wg_tile_shape": (256, 256), "sg_tile_shape": (32, 64)},
    ],
    ids=str,
)
def test_a_plans_tune_gives_its_kernel_again(tune):
    plan = schedule_for("sm_90", "bf16", 24, 4096, 4096, tune=tune)
    assert schedule_for("sm_90", "bf16", 24, 4096, 4096, tune=plan.tune).launch == plan.launch
    clean(plan.launch.code())


@tile.kernel
def square(x, out):
    acc = tile.zeros((16, 32))
    for k in range(0, x.cols, 16):
        acc = tile.mma(tile.load(x, 0, k, (16, 16)), tile.load(x, k, 0, (16, 32)), acc)
    tile.store(out, 0, 0, tile.tanh(acc))


def test_a_users_sums_stay_in_the_tensor_cores_layout():
    ptx = compiled(lambda: square[1](blank(64, 64), blank(16, 32)))
    assert (ptx.count("mma.sync"), ptx.count("shfl")) == (4, 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: xt.gemm(blank(2048, 512), blank(512, 2048), epilogue=[ep.bias(blank(2048)), ep.gelu()]),
        lambda: xt.gemm(blank(4, 4096), xt.quantize(blank(4096, 4096))),
        lambda: xt.gemm(blank(16, 4096, dtype="f2"), xt.quantize(blank(4096, 4096), 8, 32, False)),
        lambda: xt.grouped_gemm(blank(4096, 512), blank(8, 512, 512), blank(8, dtype="i4")),
        lambda: nn.mlp(blank(512, 512), blank(512, 512), blank(512, 512), w3=blank(512, 512)),
        lambda: nn.attention(*[blank(1, 2, 512, 128)] * 3),
        lambda: xt.gemm(blank(512, 512, dtype="i1"), xt.pack(blank(512, 512, dtype="i1"))),
        lambda: xt.einsum("abc,cbd->da", blank(200, 24, 40), blank(40, 24, 300)),
        lambda: nn.conv2d(blank(8, 56, 56, 64), blank(128, 3, 3, 64), padding=1),
        lambda: nn.mlp(blank(16384, 256), blank(256, 256), blank(256, 256)),
    ],
)
def test_other_products_use_tensor_cores(call):
    assert "mma" in compiled(call)


@pytest.mark.parametrize(
    "call",
    [
        lambda: in_tile.matmul(*[blank(4096, 4096)] * 3),
        lambda: in_tile.group_matmul(*[blank(4096, 4096)] * 3),
        lambda: in_tile.attention(*[blank(4, 16, 1024, 128)] * 4, True),
        lambda: nn.gemm_softmax(blank(8192, 64), blank(64, 4096)),
    ],
)
def test_a_work_groups_products_are_wgmma_fed_by_box_copies(call):
    ptx = compiled(call)
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx and "mma.sync" not in ptx


@pytest.mark.parametrize("layer", [nn.softmax, nn.rms_norm, nn.layer_norm])
def test_a_row_is_read_and_written_16_bytes_at_a_time(layer):
    accesses = re.findall(r"(?:ld|st)\.global\S*", compiled(lambda: layer(blank(4096, 4096))))
    assert accesses and all(re.search(r"\.v4\.[bfu]32|\.v2\.[bu]64", x) for x in accesses), accesses


def test_a_softmax_of_whole_rows_of_a_product_spills_only_a_few_words():
    with xt.compiling_for("sm_90") as kernels:
        nn.gemm_softmax(blank(8192, 64), blank(64, 512))
    (report,) = (assemble(kernel.code) for kernel in kernels)
    assert "wgmma" in report.assembly and report.spill_size <= 128


@pytest.mark.parametrize(
    ("rows", "dtype", "recipe"),
    [(4096, bf16, (4, 32, False)), (128, bf16, (4, 128)), (100, "f2", (4, 48, False)), (2048, bf16, (8, None))],
    ids=str,
)
def test_many_rows_meet_weights_that_the_copy_engine_has_brought(rows, dtype, recipe):
    with xt.compiling_for("sm_90") as kernels:
        weights = xt.quantize(blank(4096, 6144), *recipe)
        kernels.clear()
        xt.gemm(blank(rows, 4096, dtype=dtype), weights)
    (ptx,) = (x for x in (clean(kernel.code) for kernel in kernels) if "wgmma" in x)
    assert "ld.global" not in ptx.partition("wgmma.wait")[0]


def test_a_split_product_and_a_triangle_use_wgmma():
    x = blank(2048, 2048, dtype="f4")
    assert "k16.f32.bf16.bf16" in compiled(
        lambda: xt.gemm(blank(4096, 4096, dtype="f4")[:, :2048], x, precision="split")
    )
    for dtype, count in ("c8", 2), ("f8", 2):
        with xt.compiling_for("sm_90") as kernels:
            xt.gemm(*[blank(4096, 4096, dtype=dtype)] * 2, precision="split")
        assert len([clean(x.code) for x in kernels if b"wgmma" in x.code]) == count
    q = blank(2, 16, 2048, 64, dtype="f4")
    assert "wgmma" in compiled(lambda: xt.nn.attention(q, q, q, precision="split"))
    assert "wgmma" in compiled(lambda: xt.gemm(y := blank(4096, 4096), y.T))


def test_8_bit_floats_use_their_own_product():
    a = blank(4096, 4096, dtype=xt.float8_e4m3fn)
    for b in a.T, a.view(xt.float8_e5m2), None:
        assert "k32.f32.e4m3.e" in compiled(lambda b=b: xt.gemm(a, xt.quantize(a, format="fp8") if b is None else b))


@pytest.mark.parametrize(("depth", "mask"), [(64, None), (128, bool), (80, bf16), (256, None)], ids=str)
def test_attention_uses_wgmma_and_spills_only_a_few_words(depth, mask):
    with xt.compiling_for("sm_90") as kernels:
        nn.attention(*[blank(4, 16, 1024, depth)] * 3, mask and blank(1024, 1024, dtype=mask), causal=True)
    report = assemble(kernels[0].code)
    assert "wgmma" in report.assembly and report.spill_size <= 128 and "Performance Loss" not in report.log


@pytest.mark.parametrize("cache", [bf16, xt.float8_e4m3fn, "i1"], ids=str)
def test_decoding_has_registers_for_16_warps_and_spills_only_a_few_words(cache):
    k = blank(99, 8, 16, 128, dtype=cache)
    with xt.compiling_for("sm_90") as kernels:
        nn.attention(blank(8, 32, 1, 128), k, k, block_table=blank(8, 99, dtype="i4"))
    report = assemble(kernels[0].code)
    assert "mma.sync" in report.assembly and report.registers <= 128 and report.spill_size <= 64
    clean(kernels[1].code)


def test_the_command_writes_ptx(tmp_path, capsys):
    assert main(["compile", "--arch", "sm_90", "-m", "512", "-n", "512", "-k", "512", "-o", str(tmp_path)]) == 0
    assert ".target sm_90a" in (tmp_path / "gemm_sm_90_bf16_rr_512x512x512.ptx").read_text()
    assert re.search(r"spill +0 bytes", capsys.readouterr().out)
