"""What each of two ranks does for test_async_ranks.py."""

import numpy as np

import accel_opt as ao
from tests.optim.problems import linear, restless


def in_turns(world, *turns):
    """Each turn is a rank and what it does, while the other waits."""
    for rank, action in turns:
        if rank == world.rank:
            action()
        world.barrier()


def case_adam(world):
    """Three optimizers at once, each pushing g = 1 fifty times."""
    strategies = {"shared_memory": "async", "server": ao.Async(store="server"), "period": ao.Async(sync_period=4)}
    problems = {name: linear(0.01, size=6, update_method="adam", strategy=s) for name, s in strategies.items()}
    for _ in range(50):
        for _, optimizer in problems.values():
            optimizer.optimize([[1]])
            optimizer.tally(1 + world.rank)
    for _, optimizer in problems.values():
        optimizer.close()
    return {
        name: {"w": w.get_value(), "t": opt.state_dict()["adam/t"], "steps": opt.steps, "tally": opt.tally(0)}
        for name, (w, opt) in problems.items()
    }


def case_schedule_and_staleness(world):
    """The rate is 10 to the power of the global step, so each digit of the result is one push."""
    w, optimizer = linear(lambda step: 10.0**step, size=3, strategy=ao.Async(store="server", max_staleness=2))

    def push(*gradients):
        return lambda: [optimizer.optimize([[-g]]) for g in gradients]

    with optimizer:
        in_turns(world, (0, push(1, 2)), (1, push(3, 4, 5)), (0, push(9, 6)))
    return {"w": w.get_value()[0], "worker": optimizer.worker} | vars(optimizer.staleness)


def case_elastic(world):
    w, optimizer = linear(size=3, strategy=ao.Async(elastic_period=2, elastic_alpha=0.5))
    with optimizer:
        in_turns(world, *[(rank, lambda: optimizer.optimize_many([[[-4], [-4 - 8 * world.rank]]])) for rank in (0, 1)])
        local = w.get_value()[0]
    return [local, w.get_value()[0]]


def case_load_while_others_push(world):
    w, optimizer = linear(size=3, strategy="async", shared_variables="device")
    with optimizer:
        state = optimizer.state_dict() | {"params/0:w": np.full(3, 100), "steps": np.array(7)}
        for _ in range(20 * world.rank):
            optimizer.optimize([[1]])
        optimizer.load_state_dict(state)
        optimizer.optimize([[1]])
    return [w.get_value()[0], optimizer.steps]


def case_sync_tally(world):
    optimizer = linear(strategy="sync")[1]
    return [optimizer.tally(1 + world.rank) for _ in range(2)]


def case_exception(world):
    """Rank 0 would time out in close() if it waited, since rank 1 does not come until it has left."""
    optimizer = linear(size=3, strategy="async")[1]
    for rank in (0, 1):
        try:
            if rank == world.rank:
                with optimizer:
                    raise KeyError
        except KeyError:
            caught = True
        world.barrier()
    return caught


def case_running(world):
    optimizer, _, mean, _ = restless(strategy=ao.Async(n_update_chunks=1))
    with optimizer:
        optimizer.optimize([np.full((2, 2), 8 * world.rank)])
    return mean.get_value()
