"""Strategies: what happens between a gradient and its update."""

from typing import Any

from accel_opt import _checks
from accel_opt.optim.strategies.asynchronous import Async
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.optim.strategies.single import Single
from accel_opt.optim.strategies.synchronous import Sync
from accel_opt.sync import World

__all__ = ["Async", "Single", "Sync"]

_BY_NAME: dict[str, type[Strategy]] = {"single": Single, "sync": Sync, "async": Async}


def resolve(strategy: Any, world: World) -> Strategy:
    if strategy is None:
        return Sync() if world.size > 1 else Single()
    if isinstance(strategy, Strategy):
        return strategy
    if not isinstance(strategy, str) or strategy.lower() not in _BY_NAME:
        raise ValueError(_checks.unknown("strategy", strategy, _BY_NAME))
    return _BY_NAME[strategy.lower()]()
