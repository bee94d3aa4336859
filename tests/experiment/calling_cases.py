"""The job of test_calling_ranks.py."""

import os
import signal
from pathlib import Path

import accel_opt as ao
from accel_opt.experiment.run_folder import RunFolder
from tests import envs
from tests.experiment.small_runs import EVALUATING, rows, scores, train, until
from tests.ranks import message_of

OUT = Path(os.environ.get("OUT", ""))


class Latecomer(envs.Counter):
    """Each rank's report their own name, from their fourth episode on. The last rank can raise a signal."""

    signals = False

    def __init__(self):
        super().__init__()
        self._episodes = 0

    def step(self, action):
        *results, _ = super().step(action)
        self._episodes += results[2]
        if Latecomer.signals and self._episodes == 4 and ao.world().rank == 1:
            Latecomer.signals = False
            signal.raise_signal(signal.SIGINT)
        return *results, {f"of_{ao.world().rank}": ao.world().rank + 5, "both": 2} if self._episodes > 3 else {}


def case_sync(world):
    seen = []
    plain = train(OUT / "plain")
    # Only rank 0 needs a callback.
    first = train(OUT / "stopped", EVALUATING, None if world.rank else until(240))
    failure = message_of(train, OUT / "stopped", EVALUATING, lambda row: 1 / (row["steps"] - 400))
    after = RunFolder(OUT / "stopped").checkpoints.latest().steps
    whole = train(OUT / "stopped", EVALUATING, seen.append)
    return {
        "digests": [plain["params_sha256"], whole["params_sha256"]],
        "summary": whole,
        "scores": list(scores(OUT / "stopped").items()),
        "stops": [first["status"], first["steps"], after, [row["steps"] for row in seen]],
        "failure": failure,
    }


def _interrupted_and_resumed(name, overrides):
    overrides |= EVALUATING | {"env.id": Latecomer, "log.tensorboard": name == "sync", "total_steps": 1200}
    Latecomer.signals, interrupted = True, None
    try:
        train(OUT / name, overrides)
    except KeyboardInterrupt:
        interrupted = RunFolder(OUT / name).summary()["status"]
    ao.world().barrier()
    summary = train(OUT / name, overrides)
    return {"interrupted": interrupted, "summary": summary, "rows": rows(OUT / name)}


def case_sync_figures(world):
    return _interrupted_and_resumed("sync", {})


def case_async_figures(world):
    return _interrupted_and_resumed("async", {"strategy": "async"})


def case_async_callback(world):
    overrides = {"strategy": "async", "total_steps": 10**7, "init_from": OUT / "stopped/best"}
    return train(OUT / "endless", overrides, until(400))["status"]
