"""Three layers of a GRU over two steps."""

import numpy as np
from operands import check, operand, size

import xetile as xt

batch, inputs, hidden = size(512), size(384), size(704)
layers = [[operand(3 * hidden, width, scale=0.25) for width in (first, hidden)] for first in (inputs, hidden, hidden)]
x, exact = operand(2, batch, inputs)
got, _ = xt.nn.gru(x, [[weights for weights, _ in layer] for layer in layers])

for (_, w_ih), (_, w_hh) in layers:
    states = [np.zeros((batch, hidden))]
    for step in exact:
        (xr, xz, xn), (hr, hz, hn) = np.split(step @ w_ih.T, 3, 1), np.split(states[-1] @ w_hh.T, 3, 1)
        reset, update = 1 / (1 + np.exp(-xr - hr)), 1 / (1 + np.exp(-xz - hz))
        states.append((1 - update) * np.tanh(xn + reset * hn) + update * states[-1])
    exact = np.array(states[1:])
check(got, exact)
