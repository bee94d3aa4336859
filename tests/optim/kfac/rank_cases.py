"""What each rank does for test_ranks.py."""

import hashlib

import jax.numpy as jnp
import numpy as np

from accel_opt.graph import T, lib
from accel_opt.optim.kfac import KfacLayer, KfacOptimizer
from tests.optim.kfac.reference import Net, batches
from tests.ranks import message_of


def digest(optimizer):
    return hashlib.sha256(b"".join(value.tobytes() for value in optimizer.state_dict().values())).hexdigest()


def case_training(world):
    if world.rank:
        jnp.linalg.eigh = None  # Rank 0 decomposes for all.
    net = Net(seed=world.rank)
    with net.optimizer(shared_variables="device") as optimizer:
        for step, batch in enumerate(batches(7)):
            # Uneven shares, so that an unweighted mean would show. Once, rank 0 has nothing.
            mine = [np.split(array, [0 if step == 4 else 3])[world.rank] for array in batch]
            if step == 2:
                optimizer.optimize([array * (np.nan if world.rank else 1) for array in mine])
            optimizer.optimize(mine)
        values = net.values()
        optimizer.optimize([*mine[:2], mine[2] * (np.inf if world.rank else 1)])
        finite = all(np.isfinite(value).all() for value in optimizer.state_dict().values())
        counts = [optimizer.steps, optimizer.skipped_steps, optimizer.skipped_statistics]
        return {"values": values, "digest": digest(optimizer), "finite": finite, "counts": counts}


def case_other_options(world):
    w, x = lib.shared(np.zeros((2, 2), "float32"), "w"), T.fmatrix()
    loss, optimizer = T.dot(x, w).mean(), KfacOptimizer(1, damping=1 + world.rank)
    return message_of(lambda: optimizer.initialize([x], loss, None, [w], fisher_loss=loss, layers=[KfacLayer(w)]))
