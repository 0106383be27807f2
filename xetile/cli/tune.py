"""`xetile tune`: run the autotuner on each shape of a file, or calibrate the cost model."""

import argparse
import json
from pathlib import Path
from typing import Any

from tqdm import tqdm

from xetile.cli.shapes import Shape, read_shapes
from xetile.cli.type_names import TYPES, precision_of
from xetile.core import COL_MAJOR, Device, View
from xetile.linalg.autotune import calibration
from xetile.linalg.autotune.tuner import BUDGET, autotune, check_budget
from xetile.runtime.devices import default_device
from xetile.tuning import store
from xetile.tuning.config import KEYS
from xetile.tuning.keys import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "shapes",
        type=Path,
        nargs="?",
        metavar="SHAPES",
        help="a CSV or JSON file with m, n, k, and optionally batch and dtype",
    )
    add("--calibrate", action="store_true", help="fit the cost model's constants to this device, before any SHAPES")
    add("--budget", type=float, default=BUDGET, metavar="S", help=f"seconds for each shape (default: {BUDGET:g})")


def _label(shape: Shape) -> str:
    notes = {
        f"batch {shape.batch}": shape.batch > 1,
        "trans_a": shape.trans_a,
        "trans_b": shape.trans_b,
        "order F": shape.order == "F",
    }
    return ", ".join([f"{shape.m}x{shape.n}x{shape.k}", shape.dtype, *(note for note in notes if notes[note])])


def _tune(shape: Shape, budget: float, device: Device) -> dict[str, Any]:
    dtype = TYPES[shape.dtype]

    def blank(rows: int, cols: int, transposed: bool) -> Any:
        """The autotuner reads only an array's geometry."""
        down = transposed != (shape.order == "F")
        view = View.dense("x", dtype, (shape.batch, cols, rows) if down else (shape.batch, rows, cols))
        return device.empty(view.mT if down else view)

    a, b = blank(shape.m, shape.k, shape.trans_a), blank(shape.k, shape.n, shape.trans_b)
    layout = {"memory_layout_c": COL_MAJOR} if shape.order == "F" else None
    return autotune(a, b, precision=precision_of(shape.dtype), tune=layout, budget=budget, progress=True)


def _calibrate(device: Device) -> None:
    machine, nominal = device.machine, device.machine.target.nominal
    if not device.has_real_times:
        raise ValueError("--calibrate needs real times; unset XETILE_EMULATE and XETILE_DRY_RUN")
    store.timings("", "")  # refuses a damaged file before anything is timed
    old = store.constants(machine.identity) or nominal.constants(machine.pace)
    measured = list(tqdm(calibration.samples(device), unit="product", leave=False, disable=None))
    store.record_constants(machine.identity, new := calibration.fit(measured, machine))
    print(f"{machine.identity}\n{'':36}{'before':>10}{'fitted':>10}")
    labels = f"peak, GFLOP/s in {nominal.dtype}", "bandwidth, GB/s", "launch, microseconds"
    for label, unit, before, after in zip(labels, (1e9, 1e9, 1e-6), old, new, strict=True):
        print(f"{label:36}{before / unit:10.1f}{after / unit:10.1f}")
    errors = (calibration.error(measured, machine, constants) for constants in (old, new))
    print(f"{'a guess is off by a factor of':36}" + "".join(f"{factor:10.2f}" for factor in errors))
    print(f"The constants are in {store.path()}; later calls use them.")


def run(args: argparse.Namespace) -> int:
    if args.shapes is None and not args.calibrate:
        raise ValueError("SHAPES is missing; give a file of shapes, or --calibrate")
    budget, shapes = check_budget(args.budget), list(dict.fromkeys(read_shapes(args.shapes) if args.shapes else ()))
    device = default_device()
    for shape in shapes:
        device.check_type(TYPES[shape.dtype], f"{args.shapes}: the dtype of {_label(shape)}")
    if args.calibrate:
        _calibrate(device)
    if args.shapes is None:
        return 0
    with tqdm(shapes, unit="shape", leave=False, disable=None) as bar:
        for shape in bar:
            bar.set_description(_label(shape))
            winner = _tune(shape, budget, device)
            bar.write(f"{_label(shape)}: {json.dumps(to_json({key: winner[key] for key in KEYS}))}")
    print(f"The timings are in {store.path()}; later calls use the winners.")
    return 0
