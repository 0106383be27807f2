"""Kernels as a user writes them from the manual. The peer is Triton, and the libraries' own calls are yardsticks."""

import importlib
from collections.abc import Callable
from dataclasses import replace

import xetile as xt
from xetile.cli.bench.operations import attention, layers, products
from xetile.cli.bench.work import Array, Inputs, Sizes, Way, Work, alike, by_numpy


def _way(language: str, name: str, shape: Sizes) -> Way:
    """The function of that name in `written/`, which is given an array for its result."""

    def prepare(xp: Array, *arrays: Array) -> tuple[Array, ...]:
        module = importlib.import_module(f"xetile.cli.bench.written.in_{language}")
        return getattr(module, name), *arrays, xt.zeros(shape, like=arrays[0])

    return Way(lambda xp, function, *arrays: function(*arrays), prepare)


def _written(name: str, work: Work, shape: Sizes, library_call: Way | None = None, language: str = "tile") -> Work:
    peers = {key: way._replace(yardstick=True) for key, way in work.peers.items() if key != "inductor"}
    peers |= {"xetile built in": library_call._replace(yardstick=True)} if library_call else {}
    peers["triton"] = _way("triton", name.removeprefix("group_"), shape)
    return replace(work, ours=_way(language, name, shape), peers=peers)


def add(new: Inputs, shape: Sizes, language: str = "tile") -> Work:
    def formula(xp: Array, x: Array, y: Array) -> Array:
        return x + y

    inputs = [new(*shape)] * 2
    work = Work(inputs, Way(formula), alike(formula), by_numpy(formula, new.tolerance, 2))
    return _written("add", work, shape, language=language)


def norm(new: Inputs, shape: Sizes) -> Work:
    work = layers.rms_norm(new, shape)
    return _written("norm", work, shape, work.ours)


def _product(name: str) -> Callable[..., Work]:
    def describe(new: Inputs, m: int, n: int, k: int) -> Work:
        work = products.gemm(new, m=m, n=n, k=k)
        return _written(name, work, (m, n), work.ours)

    return describe


def attend(new: Inputs, shape: Sizes, causal: bool = False) -> Work:
    """The length is a multiple of 128, for Triton's sake."""

    def without_mask(way: Way) -> Way:
        return way._replace(prepare=lambda xp, q, k, v, _: (*way.prepare(xp, q, k, v), causal))

    work = attention.attention(new, shape, causal=causal)
    work = _written("attention", work, shape, work.ours)
    return replace(
        work, ours=without_mask(work.ours), peers={**work.peers, "triton": without_mask(work.peers["triton"])}
    )


OPERATIONS: dict[str, Callable[..., Work]] = {
    "tile.kernel.add": add,
    "tile.kernel.norm": norm,
    "tile.kernel.matmul": _product("matmul"),
    "tile.kernel.attention": attend,
    "group.gemm": _product("group_matmul"),
    "dpex.call_kernel": lambda new, shape: add(new, shape, "dpex"),
}
