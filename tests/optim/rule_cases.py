"""What each rank does for test_rule_ranks.py. Each case also runs in one process, on the whole batch."""

import jax
import numpy as np
import optax

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import T, lib
from tests.optim.problems import Regression, batches, flat
from tests.ranks import message_of

GROUPS = [{"params": "w1", "lr_mult": 0.1}, {"params": "b1", "frozen": True}, {"params": "b?", "weight_decay": 0}]
ADAMW = {"update_method": "adamw", "update_method_args": {"weight_decay": 0.3, "epsilon_after_correction": True}}
TRANSPORTS = ("host", "xla")


def share(world, array):
    """Uneven, so that a mean without weights would show."""
    return np.split(array, [3])[world.rank] if world.size > 1 else array


def trained(world, **options):
    problem = Regression(seed=world.rank)
    with problem.optimizer(**options) as optimizer:
        for batch in batches(3):
            optimizer.optimize([share(world, array) for array in batch])
    return problem.values()


def case_sharded_groups(world):
    return [trained(world, groups=GROUPS, strategy=ao.Sync(transport=t, sharded=True), **ADAMW) for t in TRANSPORTS]


def case_optax_with_the_loss_and_a_key_of_each_rank_s_own(world):
    rule = optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(world.rank)), optax.polyak_sgd())
    return [trained(world, update_method=rule, strategy=ao.Sync(transport=t)) for t in TRANSPORTS]


def case_batch_norm_and_a_target(world):
    """The ranks start apart, their data have different means, and rank 0 has no rows in the last step."""
    found = []
    for transport in TRANSPORTS:
        layer, x = nn.BatchNorm(3), T.fmatrix("x")
        w, target = (lib.shared(np.float32(start + world.rank)) for start in (1, 5))
        layer.mean.set_value(np.full(3, world.rank, "float32"))
        with ao.A2cOptimizer(0.1, update_method="sgd", strategy=ao.Sync(transport=transport)) as optimizer:
            loss = T.mean(layer(x, training=True)) + w**2
            optimizer.initialize([x], loss, None, [w], updates={target: (target + w) / 2})
            rows = batches(1)[0][0] + np.arange(12)[:, None]
            optimizer.optimize([share(world, rows)])
            optimizer.optimize([rows[: 9 * (world.rank == world.size - 1)]])
            saved = optimizer.state_dict()
        found.append(flat(saved[key] for key in sorted(saved) if key.startswith(f"worker/{world.rank}/")))
    return found


def case_disagreement(world):
    return message_of(lambda: Regression().optimizer(update_method=optax.adam(0.1 + world.rank)))
