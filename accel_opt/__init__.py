"""Multi-GPU optimizers for reinforcement learning, compiled from Aesara and PyTensor graphs.

Names load on first use: importing this package starts neither MPI nor a JAX back end.
"""

import importlib as _importlib
import typing as _typing

from accel_opt import _aesara_import

__version__ = "0.1.0"

_aesara_import.skip_blas_probe()
_aesara_import.keep_mpi_unstarted()

_HOMES = {
    "train": "accel_opt.experiment.calling",
    "load_policy": "accel_opt.experiment.exporting",
    "ConfigError": "accel_opt.experiment.config",
    "compile_function": "accel_opt.graph",
    "recompute_grad": "accel_opt.backprop",
    "A2cOptimizer": "accel_opt.optim.optimizers",
    "DqnOptimizer": "accel_opt.optim.optimizers",
    "PpoOptimizer": "accel_opt.optim.optimizers",
    "KfacOptimizer": "accel_opt.optim.kfac",
    "KfacLayer": "accel_opt.optim.kfac",
    "ParameterGroup": "accel_opt.optim.groups",
    "Solver": "accel_opt.optim.solver",
    "load_parameters": "accel_opt.optim.parameter_files",
    "save_parameters": "accel_opt.optim.parameter_files",
    "NonFiniteError": "accel_opt.optim.faults",
    "Channel": "accel_opt.channel",
    "Agent": "accel_opt.rl.agents.own",
    "DeviceEnv": "accel_opt.rl.envs.device_env",
    "ParameterServer": "accel_opt.optim.serving",
    "create_keys": "accel_opt.sync.stores.access",
    "Async": "accel_opt.optim.strategies",
    "Single": "accel_opt.optim.strategies",
    "Sync": "accel_opt.optim.strategies",
    "RankError": "accel_opt.sync",
    "world": "accel_opt.sync",
}
_MODULES = {name: f"accel_opt.{name}" for name in ("backprop", "graph", "nn", "schedules")}
__all__ = sorted([*_HOMES, *_MODULES])

if _typing.TYPE_CHECKING:
    from accel_opt import backprop as backprop
    from accel_opt import graph as graph
    from accel_opt import nn as nn
    from accel_opt import schedules as schedules
    from accel_opt.backprop import recompute_grad as recompute_grad
    from accel_opt.channel import Channel as Channel
    from accel_opt.experiment.calling import train as train
    from accel_opt.experiment.config import ConfigError as ConfigError
    from accel_opt.experiment.exporting import load_policy as load_policy
    from accel_opt.graph import compile_function as compile_function
    from accel_opt.optim.faults import NonFiniteError as NonFiniteError
    from accel_opt.optim.groups import ParameterGroup as ParameterGroup
    from accel_opt.optim.kfac import KfacLayer as KfacLayer
    from accel_opt.optim.kfac import KfacOptimizer as KfacOptimizer
    from accel_opt.optim.optimizers import A2cOptimizer as A2cOptimizer
    from accel_opt.optim.optimizers import DqnOptimizer as DqnOptimizer
    from accel_opt.optim.optimizers import PpoOptimizer as PpoOptimizer
    from accel_opt.optim.parameter_files import load_parameters as load_parameters
    from accel_opt.optim.parameter_files import save_parameters as save_parameters
    from accel_opt.optim.serving import ParameterServer as ParameterServer
    from accel_opt.optim.solver import Solver as Solver
    from accel_opt.optim.strategies import Async as Async
    from accel_opt.optim.strategies import Single as Single
    from accel_opt.optim.strategies import Sync as Sync
    from accel_opt.rl.agents.own import Agent as Agent
    from accel_opt.rl.envs.device_env import DeviceEnv as DeviceEnv
    from accel_opt.sync import RankError as RankError
    from accel_opt.sync import world as world
    from accel_opt.sync.stores.access import create_keys as create_keys


def __getattr__(name: str) -> _typing.Any:
    if name in _MODULES:
        return _importlib.import_module(_MODULES[name])
    if name.endswith("StatsOptimizer") or (name.startswith(("Sync", "Async")) and name.endswith("Optimizer")):
        raise AttributeError(  # These are accel_rl's, and the first that its users try.
            f"accel_opt has no {name}. Use DqnOptimizer, A2cOptimizer or PpoOptimizer, "
            'with strategy="sync" or "async", or statistics=True.'
        )
    if name not in _HOMES:
        raise AttributeError(f"module 'accel_opt' has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
