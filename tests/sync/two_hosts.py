"""The checks of scripts/two-hosts."""

import json
import socket
import sys
from pathlib import Path

import jax
import numpy as np

import accel_opt as ao
from tests.optim.problems import Regression, batches, flat


def transports():
    """Every transport that can cross hosts takes the steps that jax.grad gives for the whole batch."""
    world = ao.world()
    assert world.gather([socket.gethostname(), world.local_size]) == [["host-a", 2], ["host-a", 2], ["host-b", 1]]
    expected = Regression().initial
    for x, y in batches(5):
        expected = [p - 0.05 * g for p, g in zip(expected, jax.grad(Regression.jax_loss)(expected, x, y), strict=True)]
    for transport, chosen in {"auto": "hierarchical", "mpi": "mpi", "xla": "xla"}.items():
        for sharded in (False, True):
            problem = Regression(seed=world.rank)
            with problem.optimizer(update_method="sgd", strategy=ao.Sync(transport=transport, sharded=sharded)) as opt:
                for batch in batches(5):
                    opt.optimize([array[world.rank :: world.size] for array in batch])
            assert opt.transport.startswith(chosen), opt.transport
            np.testing.assert_allclose(problem.values(), flat(expected), atol=1e-6, err_msg=opt.transport)
            world.require_same(problem.values(), name="the parameters")
            if world.rank == 0:
                print("ok:", opt.transport)


def learned(folder):
    """An untrained policy holds the pole for about 20 steps."""
    summary = json.loads(Path(folder, "summary.json").read_text())
    assert (summary["status"], summary["ranks"]) == ("done", 3) and summary["eval_return_mean"] > 195, summary
    print("ok: the return is", summary["eval_return_mean"])


if __name__ == "__main__":
    {"transports": transports, "learned": learned}[sys.argv[1]](*sys.argv[2:])
