"""Recurrent layers over batches of sequences, in which episodes may follow one another."""

import numpy as np

from accel_opt.graph import T
from accel_opt.graph.library import Variable, scan
from accel_opt.nn.layers import Dense, Layer


class _Recurrent(Layer):
    _n_gates: int
    _n_states: int

    def __init__(self, n_in: int, n_out: int, *, rng: np.random.Generator, name: str | None = None) -> None:
        super().__init__(name or type(self).__name__.lower())
        self.n_out, self.state_size = n_out, n_out * self._n_states
        self.input = Dense(n_in, n_out * self._n_gates, rng=rng, gain=1, name=f"{self.name}.input")
        self.hidden = Dense(n_out, n_out * self._n_gates, rng=rng, gain=1, name=f"{self.name}.hidden")

    def __call__(self, x: Variable, state: Variable, first: Variable) -> tuple[Variable, Variable]:
        """The outputs (batch, time, n_out) and the last state.

        Args:
            x: The inputs, (batch, time, n_in).
            state: The state before them, (batch, state_size).
            first: (batch, time), true where an episode begins: the state is zeroed before that step.
        """

        def advance(drive: Variable, begins: Variable, state: Variable) -> Variable:
            return self._step(drive, T.switch(begins.dimshuffle(0, "x"), 0, state))

        states = scan(advance, [self.input(x).dimshuffle(1, 0, 2), first.T], state)
        return states[:, :, : self.n_out].dimshuffle(1, 0, 2), states[-1]

    def _gates(self, values: Variable) -> list[Variable]:
        return [values[:, n * self.n_out : (n + 1) * self.n_out] for n in range(self._n_gates)]

    def _step(self, drive: Variable, state: Variable) -> Variable:
        raise NotImplementedError


class Lstm(_Recurrent):
    """Gates in the order input, forget, candidate, output. The state is h followed by c."""

    _n_gates, _n_states = 4, 2

    def _step(self, drive: Variable, state: Variable) -> Variable:
        h, c = state[:, : self.n_out], state[:, self.n_out :]
        i, f, g, o = self._gates(drive + self.hidden(h))
        c = T.sigmoid(f) * c + T.sigmoid(i) * T.tanh(g)
        return T.concatenate([T.sigmoid(o) * T.tanh(c), c], axis=1)


class Gru(_Recurrent):
    """Gates in the order reset, update, candidate. The reset gate acts after the hidden product."""

    _n_gates, _n_states = 3, 1

    def _step(self, drive: Variable, state: Variable) -> Variable:
        (xr, xz, xn), (hr, hz, hn) = self._gates(drive), self._gates(self.hidden(state))
        z = T.sigmoid(xz + hz)
        return (1 - z) * T.tanh(xn + T.sigmoid(xr + hr) * hn) + z * state
