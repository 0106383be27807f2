"""The recorded box copies, and a model that moves one cell at a time. It shares no code with xetile."""

import base64
import itertools
import json
import zlib
from pathlib import Path

import numpy as np

CASES = json.loads((Path(__file__).parents[1] / "data/tensor_map_copy.json").read_text())["cases"]
PRESET = 0xA5
SIZES = {
    "uint8": 1, "uint16": 2, "uint32": 4, "int32": 4, "uint64": 8, "int64": 8, "float16": 2, "float32": 4,
    "float64": 8, "bfloat16": 2, "float32_ftz": 4, "tfloat32": 4, "tfloat32_ftz": 4,
}  # fmt: skip
BYTES = {"none": 0, "16B": 16, "32B": 32, "64B": 64, "128B": 128}


def source_bytes(case, count):
    if "words" in case["source"]:
        return np.resize(np.array(case["source"]["words"], "<u4").view("u1"), count)
    h = (np.arange(count, dtype="u4") + np.uint32(case["source"]["seed"])) * np.uint32(0x9E3779B1)
    return ((h ^ h >> 15) * np.uint32(0x85EBCA77) >> 24).astype("u1")


def recorded(case):
    return np.frombuffer(zlib.decompress(base64.b64decode(case["expected"])), "u1")


def cell_bytes(case):
    return BYTES[case["interleave"]] or SIZES[case["data_type"]]


def byte_of(case, x):
    return sum(i * stride for i, stride in zip(x, [cell_bytes(case), *case["global_strides"]], strict=True))


def tensor_bytes(case):
    return byte_of(case, [extent - 1 for extent in case["global_dim"]]) + cell_bytes(case)


def tiled_rows(case):
    steps = list(case["element_strides"])
    if case["interleave"] == "none":
        steps[0] = 1
    taken = [range(x, x + size, step) for x, size, step in zip(case["coords"], case["box_dim"], steps, strict=True)]
    if case["interleave"] != "none":
        taken[-2] = taken[-2][:1]
    return [[(x, *outer[::-1]) for x in taken[0]] for outer in itertools.product(*taken[:0:-1])]


def im2col_rows(case):
    cursor, first, rows = list(case["coords"]), int(case["interleave"] == "none"), []
    for _ in range(case["pixels_per_column"]):
        x = list(cursor)
        for k, offset in enumerate(case["offsets"]):
            x[first + k] += offset
        rows.append([(x[0] + channel, *x[1:]) for channel in range(case["channels_per_pixel"] if first else 1)])
        for k, axis in enumerate(range(first, first + case["rank"] - 2)):
            cursor[axis] += case["element_strides"][axis]
            if cursor[axis] < case["global_dim"][axis] + case["upper_corner"][k]:
                break
            cursor[axis] = case["lower_corner"][k]
        else:
            cursor[-1] += case["element_strides"][-1]
    return rows


def moves(case):
    """For each byte of a copy: its place in the box, its place in the tensor, and whether that is in bounds."""
    x = np.array((tiled_rows if case["kind"] == "tiled" else im2col_rows)(case))  # row, cell, dimension
    (rows, cells, _), unit, swizzle = x.shape, cell_bytes(case), BYTES[case["swizzle"]]
    pitch = swizzle if swizzle and case["interleave"] == "none" else cells * unit
    address = case["smem_offset"] + pitch * np.arange(rows)[:, None] + np.arange(cells * unit)
    if swizzle:
        address ^= address >> 3 & swizzle - 16
    place = byte_of(case, np.moveaxis(x, -1, 0))[..., None] + np.arange(unit)
    inside = ((x >= 0) & (x < case["global_dim"])).all(-1).repeat(unit)
    return address.ravel() - case["smem_offset"], place.ravel(), inside


def to_tf32(data):
    words = data.view("<u4").astype("i8")
    kept, dropped = divmod(words, 1 << 13)
    kept += (dropped > 1 << 12) | (dropped == 1 << 12) & (kept % 2 == 1)
    return np.where(np.isnan(data.view("<f4")), 0x7FFFE000, kept << 13).astype("<u4").view("u1")


def model(case, source, size):
    """The destination, of `size` bytes, after the copy."""
    (in_box, in_tensor, inside), result = moves(case), np.full(size, PRESET, "u1")
    if case["op"] == "store":
        result[in_tensor[inside]] = source[in_box[inside]]
        return result
    result[in_box] = np.resize([0xF7, 0x7F] if case["oob_fill"] == "nan" else [0], in_box.size)
    data = source[in_tensor[inside]]
    result[in_box[inside]] = to_tf32(data) if case["data_type"].startswith("tfloat32") else data
    return result


def overhang(case):
    """The bytes past the ends of rows that NVIDIA's store writes and ours does not."""
    unit, extents = cell_bytes(case), case["global_dim"]
    _, places, inside = moves(case)
    _, _, wider = moves(case | {"global_dim": [-(-extents[0] * unit // 16) * 16 // unit, *extents[1:]]})
    return places[wider & ~inside]
