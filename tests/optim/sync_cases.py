"""What each rank does for test_sync.py."""

import numpy as np

import accel_opt as ao
from accel_opt.graph import RandomStream, T, lib
from tests.optim.problems import Regression, batches, lasagne_momentum, linear, restless
from tests.ranks import message_of

SETTINGS = {
    "sgd": {"update_method": "sgd"},
    "adam": {"update_method": "adam", "grad_norm_clip": 1, "shared_variables": "device"},
    "custom": {"update_method": lasagne_momentum, "lr_mult": ao.schedules.linear(steps=9)},
}
# How 12 rows are dealt out: unevenly, so that an unweighted mean would show.
CUTS = {1: [], 2: [3], 3: [2, 7], 4: [1, 4, 4]}


def train(settings, rank=0, size=1):
    problem = Regression(seed=rank)
    optimizer = problem.optimizer(**settings)
    for batch in batches(5):
        optimizer.optimize([np.split(array, CUTS[size])[rank] for array in batch])
    return problem.values()


def train_ppo(rank=0, size=1):
    problem = Regression(seed=rank)
    optimizer = problem.optimizer(kind=ao.PpoOptimizer, epochs=2, minibatch_size=12 // size, shuffle=False)
    optimizer.optimize([array[rank::size] for array in batches(1, rows=36)[0]])
    return problem.values()


def case_equivalence(world):
    trained = {name: train(settings, world.rank, world.size) for name, settings in SETTINGS.items()}
    return trained | {"ppo": train_ppo(world.rank, world.size)}


def case_worked(world):
    """Ranks beyond the first two are empty."""
    w, optimizer = linear(grad_norm_clip=1)

    def step(first, second, weight=None):
        w.set_value(np.float32(0))
        loss, norm = optimizer.optimize([[first, second, [], []][world.rank]], weight)
        return {"applied": -w.get_value(), "norm": norm, "loss": loss, "skipped": optimizer.skipped_steps}

    return {
        "by rows": step([4], [0, 0, 0]),
        "clipped": step([10], [-9]),
        "by weight": step([1], [-1], weight=[3, 1, 5, 5][world.rank]),
        "masked": step([0.25], [np.nan], weight=int(world.rank == 0)),
        "not finite": step([1], [np.inf]),
        "all empty": message_of(step, [], []),
    }


def case_start(world):
    w, target = (lib.shared(np.full(100_000, 1 + world.rank, "float32")) for _ in range(2))
    ao.DqnOptimizer(0.1, shared_variables="device").initialize([], (w * target).sum(), [w], w)
    return [w.get_value()[-1], target.get_value()[-1]]


def case_disagreements(world):
    w, x = lib.shared(np.zeros((2, 3) if world.rank == 1 else (3, 2), "float32")), T.fvector()
    ppo = Regression().optimizer(kind=ao.PpoOptimizer, minibatch_size=4)
    return {
        "shapes": message_of(ao.A2cOptimizer(1).initialize, [x], w.sum(), None, [w]),
        "clipping": message_of(lambda: linear(grad_norm_clip=1 + world.rank)),
        "minibatches": message_of(ppo.optimize, *batches(1, rows=3 if world.rank == 1 else 8)),
    }


def case_own_things(world):
    """Each rank has its own rate, data, callable's state and stream. Only the data may count."""

    def noisy_lookahead(grads, params, rate):
        slow, noise = lib.shared(params[0].get_value()), RandomStream(world.rank).uniform(0, 0.01)
        return {params[0]: (params[0] + slow) / 2 - rate * grads[0] + noise, slow: slow}

    w, x = lib.shared(np.float32(10 * world.rank)), T.fvector()
    data = lib.shared(np.full(2 + world.rank, world.rank, "float64"))
    optimizer = ao.A2cOptimizer(1 + world.rank, update_method=noisy_lookahead)
    optimizer.initialize([], w * x.mean(), None, [w], givens={x: data[:2]})
    optimizer.optimize([])
    return w.get_value()


def case_second_network(world):
    """Its values are no parameter's yet. Data of a parameter's shape, in another kind of place, is not taken for it."""
    online, target = Regression(seed=world.rank), Regression(seed=10 + world.rank)
    ao.A2cOptimizer(1).initialize([*online.inputs, *target.inputs], online.loss + target.loss, None, online)
    w, data = (lib.shared(np.full(3, value + world.rank, "float32"), "own") for value in (0, 9))
    return [target.values(), message_of(ao.A2cOptimizer(1).initialize, [], ((w - data) ** 2).sum(), None, [w])]


def case_unclear(world):
    w, x, last = lib.shared(np.float32(world.rank)), T.fmatrix(), world.rank == world.size - 1
    data = lib.shared(np.full(2, world.rank, "float32"), "dataset")
    report = {"data": message_of(ao.A2cOptimizer(1).initialize, [], w * data.sum(), None, [w])}
    report["kept"] = bool(w.get_value() == data.get_value()[0] == world.rank)
    optimizer = ao.A2cOptimizer(1, update_method="sgd")
    optimizer.initialize([x], w * x.mean(), None, [w])
    by_time = np.full((5, 3), 4) if last else np.zeros((5, 1))
    report["widths"] = message_of(optimizer.optimize, [by_time])
    optimizer.optimize([by_time], by_time.size)
    return report | {"step": -w.get_value()}


def case_nothing_is_lost(world):
    w, row, last = lib.shared(np.zeros(8, "float32")), T.ivector(), world.rank == world.size - 1
    ppo = ao.PpoOptimizer(1, update_method="sgd", epochs=2, minibatch_size=3, strategy=ao.Sync(check_every=1))
    ppo.initialize([row], w[row].mean(), None, [w])
    ppo.optimize([np.arange(8 if last else 6)])
    report = {"rows": bool(w.get_value().all()), "steps": ppo.steps}
    w, optimizer = linear(size=4, grad_norm_clip=1, strategy=ao.Sync(accumulate=3, sharded=True))
    optimizer.optimize([[1e19]])
    optimizer.close()
    return report | {"huge": w.get_value()}


def case_index(world):
    w, row = lib.shared(np.zeros(2, "float32")), T.ivector()
    optimizer = ao.A2cOptimizer(1, update_method="sgd", strategy=ao.Sync(accumulate=2))
    optimizer.initialize([row], w[row + 1].sum(), None, [w])
    optimizer.optimize([[-1]])
    message = message_of(optimizer.optimize, [[int(world.rank == 1)]])
    optimizer.optimize([[0]])
    return [message, w.get_value()]


def case_running(world):
    """Rank 0 has one row in four, the last rank the rest, and any other none."""
    rows = {0: np.zeros((2, 2)), world.size - 1: np.arange(2.0, 14).reshape(6, 2)}.get(world.rank, np.zeros((0, 2)))
    optimizer, w, mean, latest = restless(noise_seed=world.rank)
    optimizer.optimize([rows])
    report, state = {"mean": mean.get_value(), "latest": latest.get_value()}, optimizer.state_dict()
    ends = []
    for _ in range(2):
        optimizer.optimize([rows])
        ends.append(w.get_value())
        optimizer.load_state_dict(state)
    return report | {"ends": ends, "state": {key: value.tolist() for key, value in state.items()}}


def case_two_centres(world):
    problem = Regression()
    with problem.optimizer(strategy="async"):
        return message_of(lambda: problem.optimizer(strategy="async"))
