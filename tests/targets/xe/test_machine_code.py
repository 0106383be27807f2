"""What Intel's offline compiler makes of our kernels. These are counts of instructions, not speeds."""

import collections
import re
from dataclasses import replace

import dpnp
import pytest
from sample_kernels import assert_clean, compile_kernel, disassemble
from support import GPUS as ARCHES

import xetile as xt
from bench.xe_loops import products
from xetile import epilogue as ep
from xetile import tile
from xetile.base import dtypes
from xetile.cli.compile import schedule_for
from xetile.core import Buffer, Machine, Size
from xetile.hardware import atomic_op, cache_hint, fence_op, fence_scope, get_cache_hint_code
from xetile.linalg.gemm import describe
from xetile.linalg.planning import schedule as planning
from xetile.targets.xe.devices import GPUS, PLAIN, XE_CORES
from xetile.targets.xe.staging import STAGED

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ocloc")]
ROW, COL = "row_major", "col_major"
SIZES = {"bf16": 2, "fp16": 2, "int8": 1, "tf32": 4, "fp32": 4, "fp64": 8}
HAS = {
    "pvc": SIZES,
    "bmg": SIZES,
    "dg2": ["bf16", "fp16", "int8", "fp32"],
    "mtl": ["bf16", "fp16", "int8", "fp32", "fp64"],
}
IN_CI = {"pvc": ("bf16", "int8", "tf32", "fp64"), "bmg": ("fp16",), "dg2": ("bf16", "int8"), "mtl": ("fp32",)}
SWEEP = pytest.mark.sweep
SOME = [pytest.param(arch, marks=[] if arch in ("pvc", "dg2") else SWEEP) for arch in ARCHES]
HINTS = {"uncached": "uc", "cached": "ca", "streaming": "st", "write_back": "wb", "write_through": "wt"}


def messages(listing, pattern):
    """Without the suffixes that say how an address is formed."""
    found = collections.Counter()
    for name, count in listing.messages.items():
        if re.match(pattern, name):
            found[re.sub(r"\.(ugm|a32|a64)|\.(flat|bss|bti)\[.*", "", name)] += count
    return found


def expected_products(schedule, size):
    config, lanes = schedule.config, schedule.machine.target.lanes
    (height, width), depth = config.sg_tile_shape, config.wg_tile_k
    return height // 8 * (width // lanes) * (depth * size // 32) * (config.mma_engine == "xmx")


def expected_loads(config, size, layout_a, layout_b):
    """A message moves at most 32 rows of 64 bytes; a transposed one, 16 rows of 32 bytes."""
    (height, width), depth, loads = config.sg_tile_shape, config.wg_tile_k, collections.Counter()
    if layout_a == ROW:
        loads[f"load_block2d.d{8 * size}.ca.ca"] += -(-height // 32) * -(-depth * size // 64)
    else:
        loads["load_block2d.d32t.ca.ca"] += -(-depth // 16) * -(-height * size // 32)
    if layout_b == ROW:
        loads[f"load_block2d.d{8 * size}{'v' * (size < 4)}.ca.ca"] += -(-depth // 32) * -(-width * size // 64)
    else:
        loads["load_block2d.d32t.ca.ca"] += width // 16 * -(-depth * size // 32)
    return loads


@pytest.mark.parametrize(("layout_a", "layout_b"), [(ROW, ROW), (ROW, COL), (COL, ROW), (COL, COL)])
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [pytest.param(arch, dtype, marks=[] if dtype in IN_CI[arch] else SWEEP) for arch in ARCHES for dtype in HAS[arch]],
)
def test_each_type_and_layout(arch, dtype, layout_a, layout_b):
    schedule = schedule_for(arch, dtype, 5120, 4096, 4096, layout_a=layout_a, layout_b=layout_b)
    report, target = disassemble(schedule.launch, arch), GPUS[arch]
    assert_clean(report, target, doubles=dtype == "fp64")
    assert schedule.config.mma_engine == ("xmx" if target.xmx and dtype not in ("fp32", "fp64") else "fpu")
    if target.xmx or dtype != "int8":  # with integers and no dpas, nothing marks the main loop
        assert products(report) == expected_products(schedule, SIZES[dtype])
    turned = layout_a == layout_b == COL and target.block_2d and schedule.config.mma_engine == "xmx"
    assert schedule.config.transposed == turned
    if turned:  # the loop is the row-major one, and the result is scattered
        assert messages(report.main_loop, "load") == expected_loads(schedule.config, SIZES[dtype], ROW, ROW)
        assert not messages(report.instructions, "store_block2d")
        assert dtype != "bf16" or len(report.main_loop) <= {"pvc": 72, "bmg": 63}[arch]
    elif schedule.config.loop == STAGED:
        assert (
            report.slm_size and messages(report.main_loop, "load.slm") and report.main_loop.messages["signal barrier"]
        )
    elif target.block_2d and dtype != "fp64":
        assert messages(report.main_loop, "load") == expected_loads(schedule.config, SIZES[dtype], layout_a, layout_b)
        assert set(messages(report.main_loop, "prefetch")) == {f"prefetch_block2d.d{8 * SIZES[dtype]}.ca.ca"}
        height, width = schedule.config.sg_tile_shape
        stores = {f"store_block2d.d{16 if SIZES[dtype] == 2 else 32}.st.wb": height // 8 * width // 16}
        assert messages(report.instructions, "store") == stores
    else:
        assert not messages(report.instructions, ".*block2d")


@pytest.mark.parametrize(("arch", "most"), [("pvc", 72), ("bmg", 63), ("dg2", 9 * 32)])
def test_the_bf16_loop_is_as_short_as_an_experts(arch, most):
    schedule = schedule_for(arch, "bf16", 4096, 4096, 4096, tune={"wg_tile_shape": (256, 256), "wg_tile_k": 32})
    report = disassemble(schedule.launch, arch)
    assert_clean(report, GPUS[arch])
    assert products(report) == 32
    assert len(report.main_loop) <= most
    assert sum(messages(report.main_loop, "prefetch").values()) == 2 * GPUS[arch].block_2d
    assert report.instructions.messages["signal barrier"] >= 1


@pytest.mark.parametrize("arch", SOME)
@pytest.mark.parametrize(
    ("dtype", "sizes", "tune"),
    [
        ("bf16", (4095, 4097, 4093), {}),
        ("int8", (4095, 4097, 4093), {}),
        ("fp32", (4095, 4097, 4093), {}),
        ("bf16", (1, 4096, 4096), {}),
        ("bf16", (4096, 4096, 4096), {"global_kslicing_ratio": 2}),
        ("bf16", (4096, 4096, 4096), {"local_kslicing_ratio": 2}),
        ("bf16", (4096, 4096, 4096), {"group_swizzle_policy": "snake"}),
        ("bf16", (3072, 3072, 4096), {"dispatch_policy": "stream_k"}),
    ],
    ids=str,
)
def test_unaligned_operands_and_each_dispatch(arch, dtype, sizes, tune):
    schedule = schedule_for(arch, dtype, *sizes, tune=tune)
    report = disassemble(schedule.launch, arch)
    assert_clean(report, GPUS[arch])
    if GPUS[arch].xmx:
        assert products(report) == expected_products(schedule, SIZES[dtype])
    assert bool(messages(report.instructions, "load_block2d")) == GPUS[arch].block_2d
    assert bool(schedule.launch.before) == (sizes[1] % 2 == 1) or not GPUS[arch].block_2d
    split = schedule.config.global_kslicing_ratio > 1 or schedule.config.dispatch_policy == "stream_k"
    assert sum(messages(report.instructions, "atomic_i(add|inc)").values()) == split
    assert (report.slm_size > 0) == ("local_kslicing_ratio" in tune or schedule.config.loop == STAGED)


def layer(arch, a, b, target=None, **options):
    """What `gemm` would launch for these arrays on the real GPU."""
    defaults = dict.fromkeys(("c", "epilogue", "out", "out_dtype", "precision", "tune")) | {"alpha": 1, "beta": 1}
    problem, target = describe(a, b, **defaults | options)[0], target or GPUS[arch]
    problem = replace(problem, weights=problem.weights and replace(problem.weights, target=target))
    schedule = planning.schedule(problem, {}, Machine(target, XE_CORES[arch], 0, "no device"))
    return schedule, disassemble(schedule.launch, arch)


def empty(shape, dtype=dtypes.bfloat16):
    return xt.Array(dpnp.empty(shape, dtype="u2")) if dtype == dtypes.bfloat16 else dpnp.empty(shape, dtype=dtype)


@pytest.mark.parametrize("arch", SOME)
@pytest.mark.parametrize(
    "kind",
    ["bias gelu residual", "requantize", pytest.param("dropout", marks=SWEEP), "packed", "int4", "int4 decoding"],
)
def test_fused_layers_and_weights(arch, kind):
    m, n, k = 1 if "decoding" in kind else 4096, 4096, 1024
    a, b, vector = empty((m, k)), empty((k, n)), empty(n, "f4")
    chain = {
        "bias gelu residual": [ep.bias(vector), ep.gelu(), ep.residual(empty((m, n)))],
        "requantize": [ep.scale(vector, vector), ep.relu(), ep.requantize("uint8")],
        "dropout": [ep.silu(), ep.dropout(0.1, seed=1)],
    }.get(kind, [ep.bias(vector)])
    if kind == "requantize":
        a, b = empty((m, k), "i1"), empty((k, n), "i1")
    b = xt.pack(b) if kind == "packed" else xt.quantize(b, symmetric=m > 1) if "int4" in kind else b
    schedule, report = layer(arch, a, b, alpha=0.5, epilogue=chain)
    assert_clean(report, GPUS[arch])
    if GPUS[arch].xmx:
        assert products(report) == expected_products(schedule, a.itemsize) > 0


def test_an_odd_pitch_gets_no_block_message():
    report = layer("pvc", empty((7, 17), "f4"), empty((17, 16), "f4"))[1]
    assert set(messages(report.main_loop, "load")) == {"load.d32", "load_block2d.d32.ca.ca"}  # A, and B


@pytest.mark.parametrize("arch", ARCHES)
def test_the_plain_path_builds_for_any_gpu(arch):
    schedule, report = layer(arch, empty((2048, 2048)), empty((2048, 2048)), target=replace(PLAIN, fp64=False))
    assert_clean(report, PLAIN)
    assert not report.instructions.count("dpas")
    assert not re.search(rb"__builtin_IB|intel_sub_group_2d|matrix_mad|split_barrier", schedule.launch.spirv())


def legal_pairs(action):
    for l1, l2 in ((l1, l2) for l1 in HINTS for l2 in HINTS):
        try:
            get_cache_hint_code(action, cache_hint[l1], cache_hint[l2])
        except ValueError:
            continue
        yield l1, l2


def every_hint(x, out, size, blocks):
    source, result = (tile.Descriptor(pointer, size, size, size, blocks=blocks) for pointer in (x, out))
    for row, (loading, storing) in enumerate(zip([*legal_pairs("load"), None], legal_pairs("store"), strict=True)):
        tile.store(result, 4 * row, 0, tile.load(source, 4 * row, 0, (4, 16), loading), storing)
    for row, pair in enumerate(legal_pairs("prefetch")):
        tile.prefetch(source, 64 + row, 0, (1, 16), pair)


@pytest.mark.parametrize(
    ("arch", "blocks"), [("pvc", True), ("bmg", True), ("pvc", False), ("dg2", False), ("mtl", False)]
)
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.int8, dtypes.float16], ids=str)
def test_a_cache_hint_reaches_the_message(arch, blocks, dtype):
    floats = [Buffer(name, dtype) for name in ("x", "out")]
    listing = compile_kernel(every_hint, arch, *floats, Size(0), blocks).instructions
    for action in "load", "store", "prefetch":
        found = {name[-5:] for name in messages(listing, action + "_block2d" * blocks)}
        assert found >= {f"{HINTS[l1]}.{HINTS[l2]}" for l1, l2 in legal_pairs(action)}, action


FENCES = [(op, "gpu") for op in fence_op.__members__] + [("none", scope) for scope in fence_scope.__members__]


def every_fence(x, fences):
    for place, (op, scope) in enumerate(fences):
        tile.store(tile.Descriptor(x, None, None, 16), place, 0, tile.zeros((1, 16), x.dtype))
        tile.fence("untyped_global", op, scope)
    tile.fence("shared_local", "none", "group")


@pytest.mark.parametrize("arch", ARCHES)
def test_a_fence_is_the_one_named_or_is_refused(arch):
    x, fences = Buffer("x", dtypes.float32), tuple(pair for pair in FENCES if not set(pair) & set(GPUS[arch].lacks))
    listing = compile_kernel(every_fence, arch, x, fences).instructions
    names = {"flushl2": "flushl3", "system": "sysrel", "gpu": "gpu" if GPUS[arch].block_2d else "tile"}
    wanted = {f"fence.{names.get(op, op)}.{names.get(scope, scope)}" for op, scope in fences}
    if arch == "dg2":  # whose compiler also invalidates where a fence reaches beyond the Xe core
        wanted = {re.sub(r"none(?=\.(tile|gpus))", "invalidate", name) for name in wanted}
    assert set(messages(listing, "fence")) >= wanted | {"fence.slm.none.group"}
    for pair in set(FENCES) - set(fences):
        with pytest.raises(ValueError, match="has no fence with"):
            compile_kernel(every_fence, arch, x, (pair,))


def every_atomic(integers, floats, hints):
    for place, op in enumerate(atomic_op.__members__):
        pointer, count = (
            floats if op[0] == "f" else integers,
            {"iinc": 0, "idec": 0, "load": 0}.get(op, 1 + ("xchg" in op)),
        )
        operand = tile.group_id() + place
        old = tile.atomic(op, pointer + place, *[operand, operand + 1][:count], hints=hints)
        tile.store(tile.Descriptor(pointer, None, None, 16), 2 + place, 0, tile.full((1, 16), old))


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("hints", [None, *legal_pairs("atomic")], ids=str)
def test_an_atomic_is_the_one_named(arch, hints):
    buffers = Buffer("integers", dtypes.int32), Buffer("floats", dtypes.float32)
    report = compile_kernel(every_atomic, arch, *buffers, hints)
    assert not report.has_stack_calls
    found = messages(report.instructions, "atomic")
    names = {"cmpxchg": "icas", "fcmpxchg": "fcas"}
    assert {name.partition(".")[0] for name in found} == {
        f"atomic_{names.get(op, op).removeprefix('bit_')}" for op in atomic_op.__members__
    }
    assert hints is None or all(name.endswith(f".{HINTS[hints[0]]}.{HINTS[hints[1]]}") for name in found)
