"""The first layers of a network, from the builder that a user names in `network.builder`."""

import copy
from typing import Any

import numpy as np

from accel_opt import _user_code, nn
from accel_opt.graph import T, compile_function
from accel_opt.graph.library import Variable, is_shared, is_variable
from accel_opt.graph.walk import roots
from accel_opt.rl.arguments import checked_arguments
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.settings import NetworkSettings

_TRIAL_ROWS = 3


class OwnLayers(nn.Layer):
    """Making one tries the user's layer on a few rows, which also shows the ``size`` of its output."""

    def __init__(self, name: str, spaces: Spaces, settings: NetworkSettings, rng: np.random.Generator) -> None:
        super().__init__(name)
        self._spaces = spaces
        shapes = {part.name: part.shape for part in spaces.parts} or spaces.observation_shape
        try:
            builder = _user_code.find(str(settings.builder))
            arguments = checked_arguments(settings.kwargs, "network.kwargs", builder, 2)
            self.layer: Any = builder(copy.copy(shapes), rng, **copy.deepcopy(arguments))
            self.size = self._tried(builder(shapes, np.random.default_rng(0), **arguments))
        except Exception as error:
            cause = _user_code.described(error)
            raise ValueError(f"Cannot build {settings.builder!r} (network.builder): {cause}") from error
        for param in self.get_params():
            param.name = f"{name}.{param.name}"

    def __call__(self, x: Variable) -> Variable:
        return self.layer(self._parts(x))

    def _parts(self, x: Variable) -> dict[str, Variable] | Variable:
        spans = self._spaces.spans.items()
        return {part.name: x[:, span].reshape((x.shape[0], *part.shape)) for part, span in spans} or x

    def _tried(self, twin: Any) -> int:
        """``twin`` is built anew, as a target network or a loaded policy is, and gets the same parameters."""
        shape = self._spaces.observation_shape
        x = T.TensorType("float32", shape=(None,) * (1 + len(shape)))("observations")
        params = [_params_of(layer) for layer in (self.layer, twin)]
        compute = compile_function([x], [_features(layer, self._parts(x)) for layer in (self.layer, twin)])
        if [layer.get_params() for layer in (self.layer, twin)] != params:
            raise ValueError("its layer makes parameters when it is called. Make them all in its __init__.")
        for param, other in zip(*params, strict=True):
            if param is other:
                raise ValueError(f"two of its layers share the parameter {param}. Make new ones in each call.")
            other.set_value(param.get_value())
        rows = np.random.default_rng(0).random((_TRIAL_ROWS, *shape), np.float32)
        features, twins = compute(rows)
        if len(features) != _TRIAL_ROWS or not features.size:
            raise ValueError(f"its layer must return a row for each observation, not {features.shape} for {len(rows)}.")
        if not _alike(features, twins):
            raise ValueError(
                "its layer keeps random numbers that are not parameters, so a target network or a loaded policy would "
                "have others. Make them with add_param, or draw them from a generator of your own with a fixed seed."
            )
        if not _alike(features[0], compute(rows[[0] * _TRIAL_ROWS])[0][0]):
            raise ValueError(
                "its layer's row for an observation depends on the others in the batch, which differ between acting "
                "and learning. Reduce and reshape along the later axes only."
            )
        return features.shape[1]


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    return np.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True)


def _params_of(layer: object) -> list[Variable]:
    if not (isinstance(layer, nn.Layer) and callable(layer)):
        raise ValueError(f"it must give an nn.Layer that can be called, not {layer!r:.100}.")
    return layer.get_params()


def _features(layer: Any, observations: dict[str, Variable] | Variable) -> Variable:
    features = layer(observations)
    if not is_variable(features) or (features.ndim, features.dtype) != (2, "float32"):
        found = f"{features.ndim} axes of {features.dtype}" if is_variable(features) else f"{features!r:.100}"
        raise ValueError(f"its layer must return a float32 matrix, with a row for each observation, not {found}.")
    params, used = layer.get_params(), [root for root in roots([features]) if is_shared(root)]
    for variable in used:
        if variable not in params:
            raise ValueError(
                f"its layer reads the shared variable {variable}, which would be neither trained nor saved. Make "
                "it with add_param, keep sublayers in attributes, and give fixed values as arrays. Random "
                "streams and running statistics cannot be used; nn.LayerNorm has none."
            )
    for param in params:
        if param not in used:
            raise ValueError(f"its layer's output does not depend on the parameter {param}. Use it, or remove it.")
    return features
