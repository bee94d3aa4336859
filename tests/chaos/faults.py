"""Each fault, with what must follow from it. One that comes too late to hit anything raises Missed."""

import contextlib
import functools
import os
import re
import signal
import time

from tests.chaos import audit
from tests.chaos.audit import require
from tests.chaos.layouts import CHECKPOINT_STEPS, TOTAL_STEPS
from tests.chaos.switchboard import Order

# Microseconds for a step of an environment, so that the run does not outpace its trial.
_WHILE_STARTING, _WHILE_FULL, _WHILE_AIMING = 20_000, 4000, 1500
# The steps that a run needs before it, if it is to be seen to go on.
_ROOM = 6 * CHECKPOINT_STEPS
_TRAINERS = ("rank", "worker")


class Missed(Exception):
    pass


def _a_moment(arena, rng, *, room=0, saved=0, roles=()):
    """Wait for a random step of a run, or for a save soon after it. Returns that run's folder."""

    def fit():
        folders = [folder for folder in arena.under_way() if len(audit.checkpoints(folder)) >= saved]
        if folders:
            arena.board.microseconds_per_step = _WHILE_AIMING
        folders = [folder for folder in folders if audit.logged_steps(folder) + room <= TOTAL_STEPS]
        return folders[0] if folders and arena.processes(*roles) else None

    if not arena.commands:
        arena.board.microseconds_per_step = _WHILE_STARTING if arena.layout.command == "serve" else _WHILE_AIMING
        arena.start()
    steps, in_a_save = rng.randrange(1, 3 * CHECKPOINT_STEPS), rng.random() < 0.3
    while arena.wait(fit, "the run to be under way") and arena.wait_for_steps(steps):
        if folder := fit():
            goal = arena.board.steps + CHECKPOINT_STEPS

            def saving(folder=folder, goal=goal):
                return arena.board.steps > goal or any(folder.glob("checkpoints/.step_*"))

            arena.victims = arena.processes()  # Looking for them takes longer than a save.
            if not in_a_save or arena.wait(saving, "a save", nap=0.001):
                return folder
    arena.finish()
    raise Missed


def _a_moment_of_the_start(arena, rng):
    if arena.commands:
        stop(arena)
        arena.settle()
    arena.board.microseconds_per_step = _WHILE_AIMING
    arena.start()
    due = arena.started + rng.uniform(0.1, 1) * arena.start_up
    arena.wait(lambda: time.monotonic() > due or arena.under_way(), "a moment of the start")
    arena.victims = arena.processes()


def _one_of(arena, rng, *roles):
    if not (candidates := [process for process in arena.victims if process.role in roles]):
        raise Missed
    return rng.choice(candidates)


def stop(arena):
    """Ask for a checkpoint and an end."""
    role = {"train": "rank", "serve": "server", "sweep": "sweep"}[arena.layout.command]
    for process in arena.processes(role)[:1] + arena.processes("worker"):
        process.signal(signal.SIGTERM)


def _goes_on(arena, folder):
    """The run must make another checkpoint, or finish."""
    saved = max(audit.checkpoints(folder), default=0)

    def has_moved():
        status = audit.summary(folder).get("status")
        require(status in (None, "done"), f"{folder} is {status}")
        return status or max(audit.checkpoints(folder), default=0) > saved + CHECKPOINT_STEPS

    require(arena.wait(has_moved, "the run to go on") or has_moved(), "the run ended")
    done = audit.summary(folder)
    require(done or not any(command.status for command in arena.commands[:3]), "one of the commands has failed")


def _ends(arena, *, saying=""):
    struck = time.monotonic()
    arena.wait_for_the_end()
    arena.seconds_to_end = time.monotonic() - struck
    require(re.search(saying, arena.output()), f"nothing in the output says {saying!r}")
    arena.settle()


def kill(role, arena, rng):
    _a_moment(arena, rng, roles=[role])
    _one_of(arena, rng, role).signal(signal.SIGKILL)
    _ends(arena)


def pause(role, arena, rng):
    """For good. The others must give it up."""
    _a_moment(arena, rng, roles=[role])
    arena.paused = _one_of(arena, rng, role)
    arena.paused.signal(signal.SIGSTOP)
    _ends(arena)


def kill_at_the_start(arena, rng):
    _a_moment_of_the_start(arena, rng)
    _one_of(arena, rng, *arena.layout.roles).signal(signal.SIGKILL)
    _ends(arena)


def pause_at_the_start(arena, rng):
    _a_moment_of_the_start(arena, rng)
    arena.paused = _one_of(arena, rng, *_TRAINERS, "server", "environment")
    arena.paused.signal(signal.SIGSTOP)
    _ends(arena)


def _hold(victims, seconds):
    for process in victims:
        process.signal(signal.SIGSTOP)
    time.sleep(seconds)
    for process in victims:
        process.signal(signal.SIGCONT)


def pause_briefly(arena, rng):
    folder = _a_moment(arena, rng, room=_ROOM)
    _hold([_one_of(arena, rng, *arena.layout.roles)], rng.uniform(0.1, 0.3) * arena.rules.timeout)
    _goes_on(arena, folder)


def suspend(arena, rng):
    """Every process, for longer than the time-out, as a scheduler does."""
    folder = _a_moment(arena, rng, room=_ROOM)
    _hold(arena.victims, arena.rules.timeout + 1)
    _goes_on(arena, folder)


def _give(order, arena, rng, room):
    folder = _a_moment(arena, rng, room=room)
    host = _one_of(arena, rng, *(["environment"] if "environment" in arena.layout.roles else _TRAINERS))
    board = arena.board
    board.obeyed, board.target, board.order = 0, host.pid, order
    if not arena.wait(lambda: board.obeyed or not host.usage(), "the environment to obey") or not board.obeyed:
        board.order = Order.NONE
        raise Missed
    return folder


def nan_reward(arena, rng):
    _give(Order.NAN, arena, rng, _ROOM)
    _ends(arena, saying="gave the reward nan at step")


def environment_raises(arena, rng):
    _give(Order.RAISE, arena, rng, 0)
    _ends(arena, saying="the simulator broke")


def environment_hangs(order, arena, rng):
    _give(order, arena, rng, 0)
    _ends(arena, saying="ACCEL_OPT_TIMEOUT")


def full_disk(arena, rng):
    """For the span of two checkpoints."""
    folder = _a_moment(arena, rng, room=_ROOM + 2 * CHECKPOINT_STEPS)
    arena.may_lag, arena.board.microseconds_per_step = True, _WHILE_FULL
    with arena.disk.full(arena.victims) as top_up:
        require(arena.wait_for_steps(CHECKPOINT_STEPS // 4, top_up), "the run ended")
        saved = audit.checkpoints(folder)
        require(arena.wait_for_steps(2 * CHECKPOINT_STEPS, top_up), "the run ended")
        require(saved.keys() <= audit.checkpoints(folder).keys(), "a checkpoint went while the disk was full")
    _goes_on(arena, folder)


def full_disk_at_a_stop(arena, rng):
    _a_moment(arena, rng, room=_ROOM)
    arena.may_lag, arena.board.microseconds_per_step = True, _WHILE_FULL
    with arena.disk.full(arena.victims) as top_up:
        require(arena.wait_for_steps(CHECKPOINT_STEPS // 4, top_up), "the run ended")
        stop(arena)
        # A sweep's trials write their output to the same disk.
        _ends(arena, saying="" if arena.layout.command == "sweep" else "Cannot save")
    require("Traceback" not in arena.last_output, "a full disk gave a traceback")


def truncated_checkpoint(arena, rng):
    """As a lost machine might leave it."""
    folder = _a_moment(arena, rng, room=_ROOM, saved=2)
    for process in arena.victims:
        process.signal(signal.SIGKILL)
    _ends(arena)
    whole = audit.checkpoints(folder)[audit.last_complete(folder)]
    file = rng.choice(sorted(whole.iterdir()))
    os.truncate(file, rng.randrange(file.stat().st_size - 1))
    arena.truncated.add(whole)


def of(layout):
    """By name, the faults that apply to it."""
    faults = {f"kill-{role}": functools.partial(kill, role) for role in layout.roles}
    simple = [kill_at_the_start, suspend, nan_reward, environment_raises]
    simple += [full_disk, full_disk_at_a_stop, truncated_checkpoint, pause_briefly]
    faults["environment-hangs"] = functools.partial(environment_hangs, Order.HANG)
    if len(layout.roles) > 1:  # Somebody must be left to notice.
        simple.append(pause_at_the_start)
        faults |= {f"pause-{r}": functools.partial(pause, r) for r in layout.roles if r not in ("launcher", "sweep")}
    if "launcher" in layout.roles:
        faults["environment-hangs-in-c"] = functools.partial(environment_hangs, Order.HANG_IN_C)
    return faults | {fault.__name__.replace("_", "-"): fault for fault in simple}


def strike(arena, name, rng, tries=5):
    for _ in range(tries):
        with contextlib.suppress(Missed):
            arena.seconds_to_end = None
            return of(arena.layout)[name](arena, rng)
    raise RuntimeError(f"{name} missed {tries} times.")
