"""xetile.hardware against the values that XeTLA's own C++ printed."""

import json
from pathlib import Path

import pytest

from xetile import hardware as hw

ORACLE = json.loads((Path(__file__).parents[1] / "data/xetla.json").read_text())
ENUMS = {name: v for name, v in ORACLE["enums"]["values"].items() if not name.startswith(("tune_key", "param_"))}
LOOKUP_ENUMS = {name: name.removeprefix("get_") for name in ORACLE["esimd_lookup"]["tables"]}


def rows(section):
    return [dict(zip(ORACLE[section]["columns"], case, strict=True)) for case in ORACLE[section]["cases"]]


def answer(function, *args, **kwargs):
    """The oracle writes null where XeTLA refuses."""
    try:
        return function(*args, **kwargs)
    except ValueError:
        return None


def accepts(check, *args, **kwargs):
    try:
        check(*args, **kwargs)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("name", ENUMS)
def test_enum(name):
    assert {member.name.removesuffix("_"): member.value for member in getattr(hw, name)} == ENUMS[name]


@pytest.mark.parametrize("name", LOOKUP_ENUMS)
def test_esimd_lookup_by_name_and_by_member(name):
    lookup, expected = getattr(hw, name), ORACLE["esimd_lookup"]["tables"][name]
    assert {key: answer(lookup, key) for key in expected} == expected
    assert {member.name: answer(lookup, member) for member in getattr(hw, LOOKUP_ENUMS[name])} == expected


@pytest.mark.parametrize(
    ("section", "lookup", "parse"),
    [
        ("atomic_opcode", hw.get_atomic_opcode, str),
        ("exec_size_code", hw.get_execSize_code, int),
        ("element_size_code", hw.get_element_size_code, int),
    ],
)
def test_code(section, lookup, parse):
    expected = ORACLE[section]["values"]
    assert {key: answer(lookup, parse(key)) for key in expected} == expected


@pytest.mark.parametrize(("dtype", "expected"), ORACLE["mma_argument_type"]["values"].items())
def test_mma_argument_type_raises_where_xetla_falls_through_to_u1(dtype, expected):
    assert answer(hw.mma_argument_type, dtype) is (None if expected == "U1" else hw.argument_type[expected])


@pytest.mark.parametrize("row", rows("cache_hints"))
def test_cache_hint(row):
    assert accepts(hw.check_lsc_cache_hint, row["action"], row["l1"], row["l2"]) == row["legal"]
    assert answer(getattr(hw, f"get_{row['action']}_cache_hint_code"), row["l1"], row["l2"]) == row["code"]


def apply(desc, op, *args):
    match op, args:
        case "fill_global", (size, width, height, count, *surface):
            hw.fill_tdesc(desc, size, *surface, block_width=width, block_height=height, array_len=count)
        case "fill_local", _:
            hw.fill_tdesc(desc, *args, space="local")
        case "mem_desc", (size, layout, space, *surface):
            return hw.get_tdesc(size, *surface, layout=layout, space=space)
        case "set_base_address_64" | "set_base_address_32", _:
            hw.set_tensor_base_address(desc, *args, bits=int(op[-2:]))
        case "update_offset_x" | "update_offset_y", _:
            getattr(hw, f"update_tdesc_offset{op[-1]}")(desc, *args)
        case _:
            getattr(hw, op if "block" in op else op.replace("set_", "set_tensor_", 1))(desc, *args)
    return desc


@pytest.mark.parametrize("case", ORACLE["descriptors"]["cases"])
def test_descriptor(case):
    desc = hw.TDescriptor()
    for op in case["ops"]:
        desc = apply(desc, *op)
    assert desc.words.tolist() == case["words"]
    for name, expected in case["get"].items():
        assert getattr(hw, f"get_{name}" if "block" in name else f"get_tensor_{name}")(desc) == expected


@pytest.mark.parametrize("row", rows("messages"))
def test_message(row):
    size, count, hints = row["element_bytes"], row["elements"], (row["l1"], row["l2"])
    build = {
        "load": lambda: hw.load_message(size, count, *hints, transpose=row["transpose"], vnni=row["vnni"]),
        "prefetch": lambda: hw.prefetch_message(size, *hints),
        "store": lambda: hw.store_message(size, count, *hints),
        "atomic": lambda: hw.atomic_message(row["atomic_op"], size, count, *hints),
    }
    assert build[row["kind"]]()._asdict() == {name: row[name] for name in hw.Message._fields}


@pytest.mark.parametrize("row", rows("block_2d_limits"))
def test_block_limits(row):
    size = row["element_bytes"]
    fields = ("base", "width", "height", "pitch", "offset_x", "block_width", "block_height", "array_len")
    desc = hw.get_tdesc(size, **{name: row[name] for name in fields})
    assert accepts(hw.check_block_2d_load, desc, size) == row["load"]
    assert accepts(hw.check_block_2d_load, desc, size, transpose=True) == row["load_transpose"]
    assert accepts(hw.check_block_2d_load, desc, size, vnni=True) == row["load_vnni"]
    assert accepts(hw.check_block_2d_store, desc, size) == row["store"]
