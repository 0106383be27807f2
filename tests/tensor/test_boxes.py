"""Box copies against the bytes recorded on an H100 and against a model, from the host and from kernels."""

from dataclasses import replace

import numpy as np
import pytest
from box_model import BYTES, CASES, PRESET, SIZES, model, moves, overhang, recorded, source_bytes, tensor_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_kernels import assert_clean, compile_kernel, disassemble
from support import GPUS as ARCHES
from support import dpctl, xp

import xetile as xt
from xetile import tile
from xetile.base import dtypes
from xetile.core import Buffer, Launch, Stride
from xetile.core.adoption import adopt
from xetile.layout.tensor_map import encode_im2col, encode_tiled, from_array
from xetile.runtime.devices import default_device
from xetile.targets.xe.devices import GPUS
from xetile.tensor import load_box, store_box
from xetile.tensor.boxes import box_launch
from xetile.tile import boxes
from xetile.tile.surfaces.box_maps import BoxMap

LABELS = {"id", "topic", "op", "kind", "coords", "offsets", "smem_offset", "source", "bytes_written", "expected"}
TOPICS = sorted({case["topic"] for case in CASES})
GUARD = 64


def encode(case, array):
    arguments = {key: value for key, value in case.items() if key not in LABELS}
    return (encode_tiled if case["kind"] == "tiled" else encode_im2col)(global_address=array, **arguments)


def check(case, shift=0):
    """Copies between arrays of the least size, amid guard bytes. The box starts `shift` bytes off a word."""
    box_size, storing = int(moves(case)[0].max()) + 1, case["op"] == "store"
    sides = [(tensor_bytes(case), GUARD), (box_size, GUARD + shift)]
    (source_size, source_at), (size, at) = sides[::-1] if storing else sides
    data = source_bytes(case, source_size)
    source = xp.asarray(np.pad(data, (source_at, GUARD), constant_values=0x5A))[source_at:-GUARD]
    whole = xp.asarray(np.full(at + size + GUARD, PRESET, "u1"))
    tensor, box = (whole[at:-GUARD], source) if storing else (source, whole[at:-GUARD])
    map = encode(case, tensor)
    assert box_size <= map.box_nbytes
    (store_box if storing else load_box)(map, case["coords"], box, case.get("offsets"), case["smem_offset"])
    got = xt.asnumpy(whole)
    expected = np.pad(model(case, data, size), (at, GUARD), constant_values=PRESET)
    np.testing.assert_array_equal(got, expected, case.get("id", ""))
    return got[at:]


def check_recorded(case):
    got, expected = check(case), recorded(case).copy()
    if case["op"] == "store":
        expected[overhang(case)] = PRESET
    size = max(got.size, expected.size)
    got, expected = (np.pad(x, (0, size - x.size), constant_values=PRESET) for x in (got, expected))
    np.testing.assert_array_equal(got, expected, case["id"])


@pytest.mark.parametrize("topic", TOPICS)
def test_the_bytes_are_those_recorded(topic):
    for case in CASES:
        if case["topic"] == topic:
            check_recorded(case)


@st.composite
def copies(draw):
    """Also what was never recorded: any start, stores at negative coordinates, and every swizzle with interleave."""

    def some(count, low, high):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kind, op = draw(st.sampled_from([("tiled", "load"), ("tiled", "store"), ("im2col", "load")]))
    data_type, swizzle = (draw(st.sampled_from(x)) for x in (list(SIZES), ["none", "32B", "64B", "128B"]))
    interleave = draw(st.sampled_from(["none", "none", "16B", "32B"]))
    rank = draw(st.integers(1 if (kind, interleave) == ("tiled", "none") else 3, 5))
    inner = draw(st.integers(1, (BYTES[swizzle] or 160) // 16)) * 16 // SIZES[data_type]
    extents, strides = [draw(st.integers(1, 2 * inner)), *some(rank - 1, 2, 5)], []
    span = extents[0] * (BYTES[interleave] or SIZES[data_type])
    for extent in extents[1:]:
        nested = -(-span // 32) + draw(st.integers(0, 1))
        strides.append(32 * (nested if op == "store" else draw(st.sampled_from([nested, nested, 0, 1]))))
        span += strides[-1] * (extent - 1)
    case = {
        "kind": kind, "op": op, "data_type": data_type, "rank": rank, "global_dim": extents, "global_strides": strides,
        "element_strides": some(rank, 1, 3), "interleave": interleave, "swizzle": swizzle,
        "oob_fill": draw(st.sampled_from(["zero", "nan"] if "float" in data_type else ["zero"])),
        "coords": [draw(st.integers(-5, extents[0])), *some(rank - 1, -1, 1)],
        "smem_offset": 128 * draw(st.integers(0, 9)), "source": {"seed": draw(st.integers(0, 999))},
    }  # fmt: skip
    if kind == "tiled":
        return case | {"box_dim": [inner, *some(rank - 1, 2, 4)]}
    return case | {
        "lower_corner": some(rank - 2, -3, -1), "upper_corner": some(rank - 2, -1, 1), "offsets": some(rank - 2, 0, 2),
        "channels_per_pixel": inner, "pixels_per_column": draw(st.integers(1, 80)),
    }  # fmt: skip


@settings(max_examples=250)
@given(copies())
def test_any_copy_equals_the_model(case):
    check(case)


def first(**wanted):
    return next(case for case in CASES if wanted.items() <= case.items())


@pytest.mark.parametrize("case", [first(data_type="tfloat32", op="load"), first(op="store")], ids=["load", "store"])
def test_a_box_may_start_on_any_byte(case):
    check(case, shift=3)


@pytest.mark.parametrize("x", [-(2**31), 2**31 - 1])
def test_far_coordinates_do_not_wrap(x):
    for case in first(kind="im2col"), first(rank=3, op="store"), first(data_type="float64", rank=2):
        for axis in range(case["rank"]):
            check(case | {"coords": [x if i == axis else 0 for i in range(case["rank"])]})


def test_an_im2col_start_past_its_window_wraps_after_one_row():
    case = first(kind="im2col", rank=4, interleave="none")
    check(case | {"coords": [0, case["global_dim"][1] + case["upper_corner"][0] + 2, 0, 0]})


def test_offsets_beyond_32_bits(monkeypatch):
    """The kernel is given a tensor that starts a terabyte before the array, so that only one row of it exists."""
    stride, row = 2**33 + 16, 128
    x, box = xp.asarray(np.arange(16, dtype="u1").reshape(1, 16)), xp.asarray(np.zeros(16, "u1"))
    form = BoxMap.of(map := from_array(x, (1, 16)), "tensor")
    axis = replace(form.walk.axes[0], extent=Stride(2**32), stride=Stride(stride))
    walk = replace(form.walk, base=replace(form.walk.base, offset=-stride * row), axes=(axis,))
    monkeypatch.setattr(BoxMap, "of", lambda *_: replace(form, walk=walk))
    load_box(map, (0, row), box)
    np.testing.assert_array_equal(xt.asnumpy(box), np.arange(16))


def test_work_groups_share_a_large_box_of_a_view():
    host = np.random.default_rng(0).standard_normal((260, 272)).astype(xt.bfloat16)
    map = from_array(xt.asarray(host)[2:, 8:259], (256, 256))
    load_box(map, (0, 3), box := xp.empty((256, 512), dtype="u1"))
    np.testing.assert_array_equal(xt.asnumpy(box).view("u2"), np.pad(host[5:, 8:259].view("u2"), ((0, 1), (0, 5))))


def test_a_store_is_refused_only_if_its_own_rows_collide():
    flat, box = xp.zeros(80, dtype="u1"), xp.asarray(np.ones(64, "u1"))
    map = encode_tiled(
        data_type="uint8", global_address=flat, global_dim=(32, 4), global_strides=(16,), box_dim=(32, 2)
    )
    with pytest.raises(ValueError, match="rows of this box overlap"):
        store_box(map, (0, 0), box)
    store_box(map, (0, 3), box)
    np.testing.assert_array_equal(xt.asnumpy(flat), np.arange(80) >= 48)


def read_only(x):
    x.flags.writable = False
    return x


@pytest.mark.sycl
def test_bad_input_is_refused_before_any_launch(monkeypatch):
    monkeypatch.setattr("xetile.core.Device.launch", lambda *_: pytest.fail("a kernel was launched"))
    x, box = xp.empty((8, 32), dtype="u1"), xp.empty(64, dtype="u1")
    map, images = from_array(x, (4, 16)), first(kind="im2col", rank=4)
    im2col = {"map": encode(images, xp.empty(tensor_bytes(images), dtype="u1")), "coords": (0,) * 4}
    huge = from_array(xp.empty((1,) * 5, dtype="f8"), (256, 256, 256, 256, 2), element_strides=(1, 1, 1, 1, 3))
    elsewhere = xp.empty(64, dtype="u1", sycl_queue=dpctl.SyclQueue(x.sycl_device))
    both = load_box, store_box
    for functions, changes, error, words in [
        (both, {"map": x}, TypeError, "not a TensorMap"),
        (both, {"map": encode(first(rank=2), 256)}, ValueError, "bare number"),
        (both, {"map": huge}, ValueError, "has a box of"),
        (both, {"coords": (0,)}, ValueError, "coords has 1 entries; give 2"),
        (both, {"coords": 0}, TypeError, "coords must be"),
        (both, {"coords": (0, 0.0)}, TypeError, r"coords\[1\]"),
        (both, {"coords": (2**31, 0)}, ValueError, r"coords\[0\]"),
        (both, {"offsets": (0,)}, ValueError, "only an im2col map"),
        (both, {"smem_offset": 64}, ValueError, "multiple of 128"),
        (both, {"smem_offset": -128}, ValueError, "smem_offset"),
        (both, {"smem_offset": None}, TypeError, "smem_offset"),
        (both, {"box": np.zeros(64, "u1")}, TypeError, "box is on the host"),
        (both, {"box": xp.empty(64, dtype="f4")}, TypeError, "pass a uint8 array"),
        (both, {"box": box[:63]}, ValueError, "63 bytes, too few for the 64"),
        (both, {"box": box[::-1]}, ValueError, "contiguous"),
        (both, {"box": x[6:]}, ValueError, "overlaps"),
        (both, {"box": elsewhere}, ValueError, "different SYCL queues"),
        (both, {"map": from_array(x, (2, 16), swizzle="128B")}, ValueError, "too few for the 160"),
        ([load_box], {"box": read_only(xp.empty(64, dtype="u1"))}, ValueError, "box is read-only"),
        ([store_box], {"map": from_array(read_only(xp.empty_like(x)), (4, 16))}, ValueError, "map is read-only"),
        ([load_box], im2col | {"offsets": (0,)}, ValueError, "offsets has 1 entries; give 2"),
        ([load_box], im2col | {"offsets": (0, -1)}, ValueError, r"offsets\[1\]=-1"),
        ([store_box], im2col, ValueError, "only loads"),
    ]:
        for function in functions:
            with pytest.raises(error, match=words):
                function(**{"map": map, "coords": (0, 0), "box": box} | changes)


def relay(source, out):
    """Each work-group moves four rows through local memory, and one column to the left."""
    box, row = tile.local_memory(4 * 32, dtypes.float16), 4 * tile.group_id()
    boxes.load_box(source, (1, row), box, smem_offset=128 * tile.group_id())
    tile.barrier()
    boxes.store_box(out, (0, row), box, smem_offset=128 * tile.group_id())


def relay_arguments(host):
    arrays = {"source": xp.asarray(host)[:, :21], "out": xp.asarray(host)[:, :21]}
    return arrays, tuple(BoxMap.of(from_array(x, (4, 24), swizzle="64B"), name) for name, x in arrays.items())


@pytest.mark.parametrize("target", ["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("pvc", "dg2"))])
def test_a_kernel_copies_through_local_memory(emulate, target):
    emulate(target)
    host = np.arange(240, dtype="f2").reshape(10, 24)
    arrays, maps = relay_arguments(host)
    launcher = default_device().prepare(Launch(relay, maps, default_device().machine.target, 3))
    launcher({name: adopt(x, name) for name, x in arrays.items()})
    np.testing.assert_array_equal(xt.asnumpy(arrays["out"]), np.pad(host[:, 1:21], ((0, 0), (0, 1))))


@pytest.mark.parametrize(
    ("kernel", "error", "words"),
    [
        (lambda map, box: boxes.load_box(box, (0, 0), box), TypeError, "map is a Pointer"),
        (lambda map, box: boxes.load_box(map, (0, 0), 0), TypeError, "box is a int"),
        (lambda map, box: boxes.store_box(map, (0,), box), ValueError, "coords has 1"),
        (lambda map, box: boxes.load_box(map, (0, tile.scalar(1.0)), box), TypeError, r"coords\[1\].*float32"),
    ],
)
def test_a_kernels_mistakes_are_named(kernel, error, words):
    arguments = relay_arguments(np.zeros((10, 24), "f2"))[1][0], Buffer("box", dtypes.uint8)
    with pytest.raises(error, match=words):
        Launch(kernel, arguments, GPUS["pvc"], 1).spirv()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["pvc", "dg2"])
def test_the_emulated_gpus_give_the_recorded_bytes(emulate, target):
    emulate(target)
    for case in {(case["topic"], case["kind"], case["op"]): case for case in CASES}.values():
        check_recorded(case)
    for op in "load", "store":
        case = first(op=op, data_type="float16", rank=2)
        check(case | {"coords": [-3, 0]})


@pytest.mark.slow
@pytest.mark.usefixtures("ocloc")
@pytest.mark.parametrize("arch", ARCHES)
def test_the_kernels_compile_cleanly(arch):
    maps = relay_arguments(np.zeros((10, 24), "f2"))[1]
    for storing in False, True:
        assert_clean(disassemble(box_launch(maps[0].walk, GPUS[arch], storing, True), arch), GPUS[arch])
    assert_clean(compile_kernel(relay, arch, *maps), GPUS[arch])
