"""A covering set of every public operation, type and layout. No result is looked at."""

import contextlib
import functools
import itertools
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import xetile as xt
from bench.xe_loops import grouped, through_local
from xetile import epilogue as ep
from xetile import group, hardware, nn, tensor, tile
from xetile.layout.tensor_map import encode_tiled
from xetile.tensor import BlockSparseTensorDescriptor, Context, OperationDescriptor, Plan

BF, ROOT = xt.bfloat16, Path(__file__).parents[4]
CALLS = {}


def blank(*shape, dtype=BF, order="R"):
    x = xt.asarray(np.zeros(shape if order == "R" else shape[::-1], dtype), dtype=dtype)
    return x if order == "R" else x.T


def case(name, function=None, *arguments, **options):
    if function is None:
        return functools.partial(case, name)
    CALLS[name] = functools.partial(function, *arguments, **options)
    return function


def gemm(m, n, k, dtype=BF, orders="RR", **options):
    xt.gemm(blank(m, k, dtype=dtype, order=orders[0]), blank(k, n, dtype=dtype, order=orders[1]), **options)


TYPES = {"bf16": BF, "fp16": "f2", "fp32": "f4", "fp64": "f8", "int8": "i1", "complex64": "c8", "tf32": "f4"}
for (name, dtype), orders in itertools.product(TYPES.items(), ("RR", "RC", "CR", "CC")):
    case(f"gemm {name} {orders}", gemm, 2048, 2048, 2048, dtype, orders, precision="tf32" if name == "tf32" else None)
for name in "bool", "uint8", "int16", "uint32", "int64", "complex128":
    case(f"gemm {name}", gemm, 1024, 1024, 1024, name)
for name in "bf16", "int8", "fp32":
    case(f"gemm {name} odd", gemm, 2047, 2047, 2047, TYPES[name])
    case(f"gemm {name} small and odd", gemm, 301, 203, 105, TYPES[name], "CR")
    case(f"gemm {name} one row", gemm, 1, 4096, 4096, TYPES[name], "RC")
case("gemm odd K", gemm, 2048, 2048, 1023, BF, "CR")
case("gemm long K", gemm, 256, 256, 65536, tune={"dispatch_policy": "default"})
case("gemm tiny", gemm, 3, 5, 7, "f4")
case("gemm stream-K", gemm, 1024, 2560, 4096, tune={"dispatch_policy": "stream_k"})
case("gemm global slices", gemm, 128, 128, 16384, tune={"global_kslicing_ratio": 4})
case("gemm local slices", gemm, 128, 128, 16384, tune={"local_kslicing_ratio": 4})
case("gemm snake", gemm, 2048, 2048, 1024, tune={"group_swizzle_policy": "snake"})
case("matmul batch", lambda: xt.matmul(blank(4096, 16, 16, dtype="f4"), blank(4096, 16, 16, dtype="f4")))
case("matmul mixed", lambda: xt.matmul(blank(1024, 1024, dtype="f4"), blank(1024, 1024, dtype="i1")))
case("matmul strided", lambda: xt.matmul(blank(1024, 2048)[:, ::2], blank(1024, 1024)[::-1]))
case("astype", lambda: blank(1024, 1024).astype("f4"))


def fused(chain, dtype=BF):
    gemm(2048, 2048, 1024, dtype, epilogue=chain(blank(2048, dtype="f4"), blank(2048, 2048)))


case("epilogue gelu", fused, lambda vector, _: [ep.bias(vector), ep.gelu()])
case("epilogue exact gelu", fused, lambda vector, x: [ep.bias(vector, by="row"), ep.gelu("none"), ep.residual(x)])
case("epilogue dropout", fused, lambda _, x: [ep.gated_silu(x), ep.dropout(0.1, seed=1)])
case("epilogue backward", fused, lambda _, x: [ep.gelu_backward(x), ep.tanh(), ep.sigmoid(), ep.minimum(1)])
case("epilogue requantize", fused, lambda vector, _: [ep.scale(vector), ep.relu(), ep.requantize("uint8")], "i1")


def weights(m, make, dtype=BF, **options):
    xt.gemm(blank(m, 2048, dtype=dtype), make(blank(2048, 2048, dtype=dtype), **options))


for m in 1, 512:
    case(f"packed M={m}", weights, m, xt.pack)
    case(f"int4 M={m}", weights, m, xt.quantize, bits=4, symmetric=m == 1)
case("int8 weights M=16", weights, 16, xt.quantize, bits=8)
case("int4 fp32 M=64", weights, 64, xt.quantize, "f4", bits=4)


def attention(keys, depth, dtype=BF, queries=None, masked=False, **options):
    q, k = blank(1, 8, queries or keys, depth, dtype=dtype), blank(1, 2, keys, depth, dtype=dtype)
    nn.attention(q, k, k, blank(queries or keys, keys, dtype="?") if masked else None, **options)


case("attention 64 causal", attention, 1024, 64, causal=True)
case("attention 128", attention, 1024, 128)
case("attention 128 odd keys", attention, 1023, 128, causal=True)
case("attention 64 masked", attention, 512, 64, "f2", masked=True)
case("attention 256", attention, 512, 256)
case("attention 1024", attention, 128, 1024)
case("attention 20", attention, 100, 20)
case("attention decoding", attention, 4096, 128, queries=1)
case("attention decoding 8", lambda: nn.attention(blank(2, 16, 1, 128), *[blank(2, 2, 4001, 128)] * 2))
case("attention decoding masked", attention, 1001, 64, "f2", queries=1, masked=True)
case("attention decoding fp32", attention, 4096, 128, "f4", queries=1)
case("attention 100", attention, 300, 100, causal=True)
case("attention fp32 64", attention, 512, 64, "f4")
case("attention fp32 128 masked", attention, 512, 128, "f4", masked=True)
case("attention fp64", attention, 512, 64, "f8")


def conv2d(images, filters, dtype=BF, **options):
    nn.conv2d(blank(*images, dtype=dtype), blank(*filters, dtype=dtype), **options)


case("conv2d", conv2d, (8, 56, 56, 64), (64, 3, 3, 64), padding=1)
case("conv2d int8", conv2d, (8, 28, 28, 128), (128, 3, 3, 128), "i1", padding=1, epilogue=[ep.relu()])
case("conv2d fp32 stem", conv2d, (8, 224, 224, 3), (64, 7, 7, 3), "f4", stride=2, padding=3)
case("conv2d 17 channels", conv2d, (8, 28, 28, 17), (64, 3, 3, 17), padding=1)
case("conv2d stem", conv2d, (8, 224, 224, 3), (64, 7, 7, 3), stride=2, padding=3)
case("conv2d groups", conv2d, (8, 28, 28, 64), (64, 3, 3, 16), padding=1, groups=4)
case("conv2d depthwise", conv2d, (8, 28, 28, 144), (144, 3, 3, 1), padding=1, groups=144)
case("softmax", lambda: nn.softmax(blank(512, 4096)))
case("softmax down", lambda: nn.softmax(blank(512, 4096, dtype="f4"), 0))
case("softmax_backward", lambda: nn.softmax_backward(blank(512, 4096), blank(512, 4096)))
case("layer_norm", lambda: nn.layer_norm(blank(512, 4096), blank(4096), blank(4096)))
case("layer_norm_backward", lambda: nn.layer_norm_backward(*[blank(512, 768)] * 2, *[blank(512, 1, dtype="f4")] * 2))
case("reduce_rows", lambda: nn.reduce_rows(blank(512, 4096, dtype="f4")))
case("gemm_softmax", lambda: nn.gemm_softmax(blank(512, 64), blank(64, 2048)))
case("mlp", lambda: nn.mlp(blank(8192, 256), blank(256, 1024), blank(1024, 256), blank(1024), activation="gelu"))
case("gru", lambda: nn.gru(blank(2, 64, 128), [(blank(768, 128), blank(768, 256))]))
case("rms_norm", lambda: nn.rms_norm(blank(512, 4096), blank(4096)))
case("rope", lambda: nn.rope(blank(2, 8, 512, 128), *[blank(512, 64, dtype="f4")] * 2))
case("gated mlp", lambda: nn.mlp(blank(512, 1024), blank(1024, 2048), blank(2048, 1024), w3=blank(1024, 2048)))
case("experts", lambda: xt.grouped_gemm(blank(4096, 1024), blank(8, 1024, 1024), blank(8, dtype="i4")))
case("experts int4", lambda: xt.grouped_gemm(blank(64, 1024), xt.quantize(blank(8, 1024, 1024)), blank(8, dtype="i4")))
case("gemm fp8", gemm, 2048, 2048, 2048, xt.float8_e4m3fn, "RC")
case("fp8 weights M=16", weights, 16, xt.quantize, format="fp8")
case("weights' columns", lambda: xt.quantize(blank(1024, 2048)).columns(blank(64, dtype="i4")))


def paged(queries, dtype):
    cache, table, new = blank(256, 2, 16, 128, dtype=dtype), blank(2, 128, dtype="i4"), blank(2, 2, queries, 128)
    nn.write_cache(new, new, cache, blank(*cache.shape, dtype=dtype), blank(2, queries, dtype="i4"), block_table=table)
    options = {"causal": "lower_right", "lengths": blank(2, dtype="i4"), "block_table": table, "window": 1000}
    nn.attention(blank(2, 8, queries, 128), cache, cache, **options)


case("paged decoding", paged, 1, xt.float8_e4m3fn)
case("paged prompt", paged, 256, BF)

for name in "bf16", "fp32", "complex64":
    case(f"einsum {name}", lambda t: xt.einsum("aebf,dfce->abcd", *[blank(32, 32, 32, 32, dtype=t)] * 2), TYPES[name])
case("einsum sum", lambda: xt.einsum("abc->c", blank(64, 64, 64, dtype="f4")))
case("tensordot", lambda: xt.tensordot(blank(30, 40, 50), blank(50, 40, 60), ([1, 2], [1, 0])))
case("permute", lambda: xt.permute(blank(64, 64, 64, dtype="f4"), (2, 0, 1)))


@case("plan of elements")
def _():
    x = blank(72, 56, 88, dtype="f4")
    operation = OperationDescriptor.elementwise_binary(x, "abc", x, "abc", op_a="mish", op_c="asinh")
    Plan(Context(x), operation).elementwise_binary(2, x, 3, x, blank(72, 56, 88, dtype="f4"))


@case("plan of a reduction")
def _():
    x, y = blank(72, 56, 200, dtype="c8"), blank(72, dtype="c8")
    Plan(Context(x), OperationDescriptor.reduction(x, "abc", y, "a")).reduce(1, x, 1, y, y)


@case("block-sparse")
def _():
    x = BlockSparseTensorDescriptor([[64, 64]] * 2, [(0, 0), (1, 0), (1, 1)], "f4", order="C")
    a, b, d = ([blank(64, 64, dtype="f4") for _ in range(3)] for _ in range(3))
    operation = OperationDescriptor.block_sparse_contraction(x, "mk", x, "kn", x, "mn")
    Plan(Context(a[0]), operation).block_sparse_contract(1, a, b, 1, d, d)


@case("boxes")
def _():
    x, box = blank(256, 256, dtype="f4"), blank(32 * 16 * 4, dtype="u1")
    tiled = encode_tiled(
        data_type="float32", global_address=x, global_dim=(256, 256), global_strides=(1024,), box_dim=(16, 32)
    )
    tensor.load_box(tiled, (16, 32), box)
    tensor.store_box(tiled, (0, 0), box)


@tile.kernel(sub_groups=4)
def two_layers(x, w1, w2, out):
    hidden, row = tile.local_matrix((64, 64), x.dtype), tile.group_id() * 64
    group.gemm(x.advance(row, 0), w1, hidden)
    tile.barrier()
    group.gemm(hidden, w2, out.advance(row, 0), shape=(64, None))


@tile.kernel(sub_groups=8)
def any_shape(a, b, out, rows, cols):
    group.gemm(a, b, out, tile.group_id() * rows, 0, (rows, cols))


case("user's two layers", lambda: two_layers[8](blank(512, 64), blank(64, 64), blank(64, 64), blank(512, 64)))
case("user's run-time shape", lambda: any_shape[4](blank(512, 512), blank(512, 512), blank(512, 512), 128, 512))


@case("an array of 3 GB")
def _():
    import dpnp

    xt.gemm(dpnp.empty((3 << 18, 1024), dtype="f4")[-1024:], blank(1024, 1024, dtype="f4"))


@case("user's kernels for DPAS")
def _():
    x = blank(512, 512)
    if tile.target_of(x).xmx:
        through_local[8, 4](x, x, x)
        grouped[4, 8](x, blank(4, 512, 512), blank(5, dtype="i4"), x)


@tile.kernel(sub_groups=2)
def handed_over(source, out):
    buffer, full = tile.local_matrix((8, 16), "f4"), tile.named_barrier([0], [1])
    if tile.sub_group_id() == 0:
        tile.store(buffer, 0, 0, tile.load(source))
    full.arrive_wait()
    if tile.sub_group_id() == 1:
        tile.store(out, tile.cumsum(tile.load(buffer, 0, 0, (8, 16)), 1))


@tile.kernel
def described(source, out):
    hardware.update_tdesc_offsetx(source, 16 * tile.group_id() - 16)
    tile.store(out, tile.load(source))


@case("user's descriptors")
def _():
    descriptors = [hardware.tdesc_of(blank(64, 64, dtype="f4"), 16, 8) for _ in range(2)]
    described[2](*descriptors)
    if tile.target_of(descriptors[0].array).block_2d:
        handed_over[1](*descriptors)


def dpex_kernels():
    from examples.dpex_gemm import dpex, layer

    @dpex.kernel
    def mirror(item, x, shared):
        shared[item.get_local_id(0)] = x[item.get_global_id(0)]
        dpex.kernel_api.group_barrier(item.get_group())
        dpex.kernel_api.AtomicRef(x, 0).fetch_add(shared[63 - item.get_local_id(0)])

    x = blank(256, dtype="i4")
    dpex.call_kernel(mirror, dpex.NdRange((256,), (64,)), x, dpex.kernel_api.LocalAccessor(64, x.dtype))
    layer(*(blank(rows, 256, dtype="f2") for rows in (256, 256, 1, 256)))


if sys.version_info < (3, 12):
    case("numba-dpex's kernels", dpex_kernels)


def taught(path):
    """Without its assertions, as no result is right."""
    text = (ROOT / path).read_text()
    with tempfile.TemporaryDirectory() as folder, mock.patch("numpy.testing.assert_allclose"):
        text = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)) or text
        (script := Path(folder, "taught.py")).write_text(text)
        with mock.patch("sys.path", [str((ROOT / path).parent), *sys.path]), contextlib.suppress(SystemExit):
            exec(compile(text, script, "exec", optimize=1), {"__name__": "__main__", "__file__": str(script)})


for path in (
    "docs/kernels.md",
    "docs/tensor-maps.md",
    "examples/tile_gemm.py",
    "examples/xetla/02_basic_gemm.py",
):
    case(f"taught in {path}", taught, path)
