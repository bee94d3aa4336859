"""ACKTR (Wu et al. 2017): A2C whose step is K-FAC's natural gradient, within a trust region."""

from collections.abc import Iterator

from accel_opt import nn
from accel_opt.graph.library import Variable
from accel_opt.optim.kfac import KfacLayer, KfacOptimizer
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl.agents.a2c import A2c
from accel_opt.rl.seeds import Stream
from accel_opt.rl.settings.policy_gradient import AcktrSettings, KfacSettings

_PER_LAYER = {"separate_bias", "spatial_average", "channel_factorization"}


class Acktr(A2c):
    options: AcktrSettings

    def _make_optimizer(
        self, strategy: Strategy, inputs: list[Variable], loss: Variable, figures: Variable
    ) -> KfacOptimizer:
        options = self.optimizer_options(strategy)
        del options["update_method"], options["update_method_args"]
        optimizer = KfacOptimizer(**options, **self.options.kfac.model_dump(exclude=_PER_LAYER))
        observations, memory = inputs[0], inputs[-4:-2] if self.recurrent else []
        if self.recurrent:
            observations = observations.reshape((-1, *self.spaces.observation_shape))
        policy, values, _ = self.network(observations, *memory)
        fisher_loss = nn.fisher_loss(policy, values, noise=self.graph_stream(Stream.NOISE))
        layers = self._layers(self.options.kfac)
        optimizer.initialize(inputs, loss, None, self.network, fisher_loss=fisher_loss, layers=layers, outputs=figures)
        return optimizer

    def _layers(self, kfac: KfacSettings) -> list[KfacLayer]:
        if kfac.channel_factorization and self.spaces.parts:
            raise ValueError("agent.kfac.channel_factorization needs observations that are one image.")
        # The first dense layer of a tower sees the last convolution's output, flattened with the channels last.
        views: dict[nn.Layer, tuple[int, int]] = {
            tower.layers[0]: (conv.size // conv.channels, conv.channels)
            for tower in self.network.towers
            for conv in tower.encoder.convs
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
