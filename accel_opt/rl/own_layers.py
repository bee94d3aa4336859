"""The first layers of a network, from the builder that a user names in `network.builder`."""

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
            self.layer: Any = builder(shapes, rng, **checked_arguments(settings.kwargs, "network.kwargs", builder, 2))
            self.size = self._tried()
        except Exception as error:
            cause = _user_code.described(error)
            raise ValueError(f"Cannot build {settings.builder!r} (network.builder): {cause}") from error
        for param in self.get_params():
            param.name = f"{name}.{param.name}"

    def __call__(self, x: Variable) -> Variable:
        spans = self._spaces.spans.items()
        return self.layer({part.name: x[:, span].reshape((x.shape[0], *part.shape)) for part, span in spans} or x)

    def _tried(self) -> int:
        if not (isinstance(self.layer, nn.Layer) and callable(self.layer)):
            raise ValueError(f"it must give an nn.Layer that can be called, not {self.layer!r:.100}.")
        shape = self._spaces.observation_shape
        features = self(x := T.TensorType("float32", shape=(None,) * (1 + len(shape)))("observations"))
        if not is_variable(features) or (features.ndim, features.dtype) != (2, "float32"):
            found = f"{features.ndim} axes of {features.dtype}" if is_variable(features) else f"{features!r:.100}"
            raise ValueError(f"its layer must return a float32 matrix, with a row for each observation, not {found}.")
        params, used = self.get_params(), [root for root in roots([features]) if is_shared(root)]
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
        rows, size = compile_function([x], features)(np.zeros((_TRIAL_ROWS, *shape), np.float32)).shape
        if rows != _TRIAL_ROWS or not size:
            raise ValueError(f"its layer must return a row for each observation, not {rows, size} for {_TRIAL_ROWS}.")
        return size
