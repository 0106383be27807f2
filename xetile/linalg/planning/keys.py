"""The tune keys that describe the operands. They are checked against them, and never override them."""

from dataclasses import replace
from typing import Any

from xetile.base import dtypes
from xetile.core import COL_MAJOR, ROW_MAJOR, View, layout_of
from xetile.linalg.problem import Problem


def _leading_dimension(view: View, layout: str) -> int:
    axis = -1 if layout == COL_MAJOR else -2
    return view.strides[axis] if view.shape[axis] > 1 else 0


def _check_operand(tune: dict[str, Any], letter: str, view: View, problem: Problem) -> None:
    def refuse(key: str, fact: str, mend: str) -> ValueError:
        return ValueError(
            f"tune: {key}_{letter} is {tune[f'{key}_{letter}']!r}, but {view.name} {fact}; {mend}, or drop the key"
        )

    quantised = letter == "b" and problem.weights and problem.weights.bits  # these stand for the activations' type
    name, layout = dtypes.short_name((problem.a if quantised else view).dtype), layout_of(view)
    if tune.get(f"data_type_{letter}", name) not in (name, "tf32" if name == "fp32" and letter != "c" else name):
        raise refuse("data_type", f"is {name}", f"use {name!r}")
    if tune.get(f"memory_space_{letter}", "global") != "global":
        raise refuse("memory_space", "is in global memory, as every array is", "use 'global'")
    if letter == "b" and problem.weights:
        return
    wanted = tune.get(f"memory_layout_{letter}", layout)
    axis = -1 if wanted == ROW_MAJOR else -2
    if wanted != layout and view.shape[axis] > 1 and view.strides[axis] != 1 and all(view.shape):
        raise refuse("memory_layout", f"is {layout}", "copy the array to that layout")
    if (leading := _leading_dimension(view, wanted)) % (alignment := tune.get(f"memory_alignment_{letter}", 1)):
        raise refuse(
            "memory_alignment", f"has a leading dimension of {leading}", f"pad it to a multiple of {alignment}"
        )


def honour(problem: Problem, tune: dict[str, Any]) -> Problem:
    """The problem as `tune` changes it. A key that contradicts the operands is refused."""
    for letter, view in zip("abc", (problem.a, problem.b, problem.out), strict=True):
        _check_operand(tune, letter, view, problem)
    if "data_type_acc" in tune:
        allowed = {problem.acc, dtypes.float64 if problem.acc.kind == "f" else dtypes.int64}
        if tune["data_type_acc"] not in (names := sorted(map(dtypes.short_name, allowed))):
            raise ValueError(
                f"tune: {problem.dtype} cannot be summed in data_type_acc {tune['data_type_acc']!r}; use one of {names}"
            )
        problem = replace(problem, acc=dtypes.as_dtype(tune["data_type_acc"], "data_type_acc"))
    if problem.tf32 or "tf32" in (tune.get("data_type_a"), tune.get("data_type_b")):
        if problem.dtype != dtypes.float32:
            raise ValueError(f"precision: tf32 rounds float32 products, and this one is {problem.dtype}; leave it out")
        if problem.acc != dtypes.float32:
            raise ValueError("tune: tf32 products are summed in fp32, but data_type_acc is 'fp64'; drop one of them")
        problem = replace(problem, tf32=True)
    if (precision := tune.get("precision", problem.precision)) != problem.precision:
        if problem.precision:
            raise ValueError(f"tune: precision is {precision!r}, but the call's is {problem.precision!r}; drop one")
        problem = replace(problem, precision=precision)
    if tune.get("pre_processing") == "mata_neg_filter":
        if problem.is_complex:
            raise ValueError("tune: pre_processing 'mata_neg_filter' needs real operands; leave it out")
        problem = replace(problem, filtered=problem.a.name)
    return problem
