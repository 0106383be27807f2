"""`xetile compile`: a GEMM's SPIR-V or PTX for a GPU, with no device, and the machine code's figures."""

import argparse
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from xetile.base import dtypes
from xetile.base.dtypes import BYTES, accumulator
from xetile.cli.type_names import HELP, usual_name
from xetile.core import COL_MAJOR, ROW_MAJOR, Operands, View
from xetile.core.targets import GPU_NAMES, machine_named
from xetile.linalg.gemm import _product_type, _result_type
from xetile.linalg.planning import schedule as planning
from xetile.linalg.planning.keys import honour
from xetile.linalg.problem import Problem
from xetile.linalg.steps import Steps
from xetile.tuning.keys import as_count, from_json, normalize

LAYOUTS = (ROW_MAJOR, COL_MAJOR)


def schedule_for(
    arch: str,
    dtype: Any,
    m: int,
    n: int,
    k: int,
    *,
    batch: int = 1,
    layout_a: str = ROW_MAJOR,
    layout_b: str = ROW_MAJOR,
    b_dtype: Any = None,
    out_dtype: Any = None,
    tune: Any = None,
) -> planning.Schedule:
    """What `gemm` would launch for dense arrays on this GPU. It needs no device. `dtype` may be "tf32"."""
    if arch not in GPU_NAMES:
        raise ValueError(f"arch: {arch!r} is not a GPU target; use one of {', '.join(GPU_NAMES)}")
    m, n, k, batch = map(as_count, (m, n, k, batch), ("m", "n", "k", "batch"))
    keys, tf32 = normalize(tune), isinstance(dtype, str) and dtype == "tf32"
    if keys.pop("epilogue_policy", ()):
        raise ValueError("tune: epilogue_policy needs arrays on a device; leave it out, or use xt.plan_gemm")
    left = dtypes.float32 if tf32 else dtypes.as_dtype(dtype, "dtype")
    right = left if b_dtype is None else dtypes.as_dtype(b_dtype, "b_dtype")

    def dense(name: str, kind: dtypes.DType, rows: int, cols: int, layout: str) -> View:
        if layout not in LAYOUTS:
            raise ValueError(f"layout_{name}: {layout!r} is not a layout; use one of {', '.join(LAYOUTS)}")
        view = View.dense(name, kind, (batch, cols, rows) if layout == COL_MAJOR else (batch, rows, cols))
        return view.mT if layout == COL_MAJOR else view

    promoted = dtypes.int32 if {left, right} <= BYTES else dtypes.promote(left, right)
    result = _result_type(promoted, None, out_dtype, keys)
    a, b = dense("a", left, m, k, layout_a), dense("b", right, k, n, layout_b)
    out = dense("out", result, m, n, keys.get("memory_layout_c", ROW_MAJOR))
    problem = Problem(a, b, out, (), kind := _product_type(promoted, result), accumulator(kind), tf32)
    steps = Steps(Operands(), out.shape, problem.dtype, honour(problem, keys).acc)
    steps.scale(1, None, 0)
    machine = machine_named(arch, "arch")
    return planning.schedule(replace(problem, steps=steps.finish(result)), keys, machine)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", required=True, choices=GPU_NAMES, help="the GPU family")
    add("--dtype", default="bf16", type=usual_name, help=f"the type of A and B: {HELP} (default: bf16)")
    for size, meaning in ("m", "rows of A"), ("n", "columns of B"), ("k", "columns of A and rows of B"):
        add(f"-{size}", type=int, required=True, help=meaning)
    add("--batch", type=int, default=1, metavar="N", help="products in the batch (default: 1)")
    for name in "ab":
        add(f"--layout-{name}", default=ROW_MAJOR, choices=LAYOUTS, help=f"of {name.upper()} (default: {ROW_MAJOR})")
    add("--tune", default="{}", metavar="JSON", help="""a tune dict, such as '{"wg_tile_shape": [256, 256]}'""")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the .spv or .ptx file")


def run(args: argparse.Namespace) -> int:
    try:
        tune = from_json(json.loads(args.tune))
    except json.JSONDecodeError as error:
        raise ValueError(f"""--tune is not valid JSON ({error}); write it as '{{"wg_tile_k": 32}}'""") from None
    layouts = {"layout_a": args.layout_a, "layout_b": args.layout_b}
    plan = schedule_for(args.arch, args.dtype, args.m, args.n, args.k, batch=args.batch, tune=tune, **layouts)
    assert plan.launch is not None
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"-o: cannot make the folder {args.output} ({error.strerror}); choose another path") from None
    sizes = f"{args.batch}x" * (args.batch > 1) + f"{args.m}x{args.n}x{args.k}"
    target, layout = plan.machine.target, args.layout_a[0] + args.layout_b[0]
    path = args.output / f"gemm_{args.arch}_{args.dtype}_{layout}_{sizes}.{target.suffix}"
    path.write_bytes(code := plan.launch.code())
    views = plan.problem.a, plan.problem.b, plan.problem.out
    far = any(math.prod(view.shape) * view.dtype.itemsize >= target.near_bytes for view in views)
    print(
        plan.summary(tune),
        f"{'written':24}{path}",
        f"{'build options':24}{target.options(code, far) or 'none'}",
        sep="\n",
        flush=True,
    )
    if target.find_inspector() is None:
        print(f"Put {target.inspector} on PATH to see the machine code's figures.")
        return 0
    print("\n".join(f"{name:24}{figure}" for name, figure in target.inspect(code).figures.items()))
    return 0
