"""ACKTR (Wu et al. 2017): A2C whose step is K-FAC's natural gradient, within a trust region."""

from collections.abc import Iterator
from typing import Any

from accel_opt import nn
from accel_opt.optim.kfac import KfacLayer, KfacOptimizer
from accel_opt.rl.agents.policy_gradient import A2c
from accel_opt.rl.settings import KfacSettings
from accel_opt.rl.team import Stream

_PER_LAYER = {"separate_bias", "spatial_average", "channel_factorization"}


class Acktr(A2c):
    """The factors are in the optimizer's state, and the sampled loss draws from a stream that is checkpointed."""

    def start(self, strategy: Any) -> None:
        options = self.optimizer_options(strategy)
        del options["update_method"], options["update_method_args"]
        self.optimizer = KfacOptimizer(**options, **self.options.kfac.model_dump(exclude=_PER_LAYER))
        inputs, loss = self._loss()
        observations, memory = inputs[0], inputs[-2:] * self.recurrent
        if self.recurrent:
            observations = observations.reshape((-1, *self.spaces.observation_shape))
        policy, values, _ = self.network(observations, *memory)
        self.optimizer.initialize(
            inputs,
            loss,
            None,
            self.network,
            lr_mult=self._lr_mult,
            fisher_loss=nn.fisher_loss(policy, values, noise=self.graph_stream(Stream.NOISE)),
            layers=self._layers(self.options.kfac),
        )

    def _layers(self, kfac: KfacSettings) -> list[KfacLayer]:
        # The first dense layer of a tower sees the last convolution's output, flattened with the channels last.
        views: dict[nn.Layer, tuple[int, int]] = {
            tower.layers[0]: (tower.encoder.size // tower.encoder.channels, tower.encoder.channels)
            for tower in self.network.towers
            if kfac.channel_factorization
        }
        return [
            KfacLayer(
                layer.W,
                layer.b,
                separate_bias=kfac.separate_bias,
                spatial_average=kfac.spatial_average and isinstance(layer, nn.Conv),
                channel_factorization=views.get(layer, False),
            )
            for layer in _linear_layers(self.network)
        ]


def _linear_layers(layer: nn.Layer) -> Iterator[nn.Dense | nn.Conv]:
    if isinstance(layer, nn.Dense | nn.Conv):
        yield layer
    elif isinstance(layer, nn.Lstm | nn.Gru):
        yield layer.input  # Its other weights are applied inside a scan, and take the plain gradient.
    else:
        for inner in layer._sublayers():
            yield from _linear_layers(inner)
