"""The gated recurrent unit, with PyTorch's formulas and weights."""

from collections.abc import Sequence
from typing import Any

from xetile import epilogue as ep
from xetile import tile
from xetile.core import Tensor, cdiv, round_up
from xetile.core.public import planned
from xetile.epilogue.formulas import sigmoid
from xetile.kernels.sums import sum_type
from xetile.linalg.gemm import gemm
from xetile.linalg.weights.packing import pack
from xetile.nn.arrays import Arrays, common_type
from xetile.tensor.einsum.functions import permute

_WORTH_PACKING = 4  # steps
_PARTS = "w_ih", "w_hh", "b_ih", "b_hh"


@tile.kernel(streams=True)
def _gates(from_x: Any, from_h: Any, bias: Any, before: Any, after: Any, share: int, span: int) -> None:
    """`from_x` and `from_h` are the two products, as (3, batch, hidden). Before the first state there is only one."""
    shape = 1, 2 * tile.target().width
    for row in range(tile.group_id(0) * share, min((tile.group_id(0) + 1) * share, after.rows)):
        for col in range(tile.group_id(1) * span, min((tile.group_id(1) + 1) * span, after.cols), shape[1]):
            x = [tile.load(from_x[gate], row, col, shape) for gate in range(3)]
            h = [0 if from_h is None else tile.load(from_h[gate], row, col, shape) for gate in range(3)]
            h = [h[gate] + (0 if bias is None else tile.load(bias, gate, col, shape)) for gate in range(3)]
            reset, update = sigmoid(x[0] + h[0]), x[1] + h[1]
            new = tile.tanh(x[2] + reset * h[2])
            old = 0 if before is None else tile.load(before, row, col, shape)
            tile.store(after, row, col, sigmoid(-update) * new + sigmoid(update) * old)


def _layer(x: Tensor, weights: list[Any], state: Any, out: Tensor, arrays: Arrays) -> None:
    """The inputs' products do not depend on the state, so those of all steps are one."""
    (steps, batch, hidden), dtype, (w_ih, w_hh, b_ih, b_hh) = out.shape, sum_type(out), weights
    from_x, from_h = arrays.empty((steps, batch, 3 * hidden), dtype), arrays.empty((batch, 3 * hidden), dtype)
    gemm(x, w_ih.transpose(), epilogue=[] if b_ih is None else [ep.bias(b_ih)], out=from_x)
    from_x = from_x.reshape(steps, batch, 3, hidden).transpose(0, 2, 1, 3)
    by_gate = from_h.reshape(batch, 3, hidden).transpose(1, 0, 2)
    recurrent = pack(w_hh.transpose(), precision="native") if steps >= _WORTH_PACKING else w_hh.transpose()
    bias = b_hh and b_hh.restrided((3, hidden), (hidden * b_hh.strides[0], b_hh.strides[0]))
    share = cdiv(arrays.target.habits.gate_block, hidden)
    span = round_up(arrays.target.habits.gate_block, 2 * arrays.target.width)
    gates = _gates[cdiv(batch, share), cdiv(hidden, span)]
    for step in range(steps):
        if state is not None:
            gemm(state, recurrent, out=from_h)
        after = out[step]
        gates(from_x[step], None if state is None else by_gate, bias, state, after, share, span)
        state = after


@planned
def gru(x: Any, layers: Sequence[Sequence[Any]], h0: Any = None, *, out: Any = None) -> tuple[Any, Any]:
    """The last layer's states, as (steps, batch, hidden), and each layer's last state, as (layers, batch, hidden).

    `x` is (steps, batch, inputs). A layer is `(w_ih, w_hh)` or `(w_ih, w_hh, b_ih, b_hh)`, each with the reset, update
    and new gates one after another along its first axis. `h0` holds the first states, which are otherwise zero.
    """
    if (
        not isinstance(layers, list | tuple)
        or not layers
        or not all(isinstance(y, list | tuple) and len(y) in (2, 4) for y in layers)
    ):
        raise TypeError("layers must be a list of one or more (w_ih, w_hh) or (w_ih, w_hh, b_ih, b_hh)")
    named = [
        {f"{part} of layer {i}": y for part, y in zip(_PARTS, (*layer, None, None), strict=False)}
        for i, layer in enumerate(layers)
    ]
    arrays = Arrays(x=x, h0=h0, **{name: y for weights in named for name, y in weights.items()})
    x, h0, *parts = arrays.given
    steps, batch, inputs = arrays.expect("x", ("steps", "batch", "inputs"))
    hidden = arrays.expect("w_hh of layer 0", ("3 * hidden", "hidden"))[1]
    if not steps or not hidden:
        raise ValueError(f"x has {steps} steps and the state {hidden} elements; give each at least one")
    for number, weights in enumerate(named):
        shapes = (3 * hidden, hidden if number else inputs), (3 * hidden, hidden), (3 * hidden,), (3 * hidden,)
        for name, shape in zip(weights, shapes, strict=True):
            arrays.expect(name, shape, optional=name.startswith("b"))
    arrays.expect("h0", (len(layers), batch, hidden), optional=True)
    dtype = common_type(x, *parts[::4], *parts[1::4])
    states, last = arrays.results([((steps, batch, hidden), dtype), ((len(layers), batch, hidden), dtype)], out)
    for number in range(len(layers)):
        out = states if number == len(layers) - 1 else arrays.empty(states.shape, dtype)
        if batch:
            _layer(x, parts[4 * number : 4 * number + 4], None if h0 is None else h0[number], out, arrays)
            permute(out[-1], (0, 1), out=last[number])
        x = out
    return arrays.wrap(x), arrays.wrap(last)
