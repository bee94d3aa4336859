"""Gymnasium environments in worker processes, for those that are slow to step.

A worker is a fresh interpreter, since forking is unsafe once JAX or MPI has started, and it sees neither the
launcher nor a GPU. It gets its settings as JSON, and trades safetensors over a socket pair. While it is busy
it sends empty messages, so that only a single call into an environment can time out.
"""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from accel_opt import _user_code
from accel_opt.rl.envs.interface import Outcomes, Plans, Spaces, Step
from accel_opt.rl.envs.local import LocalEnvs
from accel_opt.rl.envs.screening import UnfitValueError
from accel_opt.rl.faults import DataError
from accel_opt.rl.settings import EnvSettings
from accel_opt.sync.ending import signal_when_orphaned
from accel_opt.sync.launcher import outside_the_job
from accel_opt.sync.waiting import LONGEST_GAP, Stopwatch, start_up_seconds, timeout_seconds

_ARRAYS = ("observations", "rewards", "terminated", "truncated")
_SECONDS_TO_CLOSE = 2


def _packed(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _unpacked(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


class _ClosedError(ConnectionError):
    """The peer is gone. An environment's own connection to its simulator raises another."""


class _Link:
    """Messages over a socket, each after its length. A peer that stalls, even halfway through one, is timed out."""

    def __init__(self, end: socket.socket, timeout: float) -> None:
        self.end, self.timeout = end, timeout
        end.settimeout(None if timeout == math.inf else LONGEST_GAP / 2)

    def _transfer(self, move: Callable[[memoryview], int], rest: memoryview) -> None:
        stopwatch = Stopwatch()
        while rest:
            try:
                if not (count := move(rest)):
                    raise _ClosedError
                rest = rest[count:]
            except ConnectionError:
                raise _ClosedError from None
            except TimeoutError:
                if stopwatch.read() > self.timeout:
                    raise

    def send(self, data: bytes) -> None:
        self._transfer(self.end.send, memoryview(len(data).to_bytes(8, "little") + data))

    def receive(self) -> bytes:
        self._transfer(self.end.recv_into, memoryview(length := bytearray(8)))
        self._transfer(self.end.recv_into, memoryview(data := bytearray(int.from_bytes(length, "little"))))
        return bytes(data)


class _Worker:
    def __init__(self, settings: EnvSettings, envs: np.ndarray) -> None:
        #: The places of its environments in their group.
        self.envs = envs
        ours, theirs = socket.socketpair()
        self._id, self.link = settings.id, _Link(ours, start_up_seconds())
        hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
        # To Linux a parent is the thread that started the child, and only the main one lasts as long as the rank.
        parent = os.getpid() if threading.current_thread() is threading.main_thread() else None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as remote; remote.serve({theirs.fileno()}, {parent})"],
                env=outside_the_job() | hidden,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def write(self, data: bytes) -> None:
        try:
            self.link.send(data)
        except (ConnectionError, TimeoutError) as error:
            raise self._lost(error) from None

    def reply(self) -> dict[str, np.ndarray]:
        try:
            while not (data := self.link.receive()):
                pass
        except (ConnectionError, TimeoutError) as error:
            raise self._lost(error) from None
        if "error" not in (reply := load(data)):
            return reply
        match _unpacked(reply["error"]):
            case ["unfit", what, why, env]:
                raise UnfitValueError(what, why, int(self.envs[env]))
            case ["data", message]:
                raise DataError(message)
            case ["making", message]:
                raise ValueError(message)
            case other:
                raise RuntimeError(f"A worker for {self._id} raised {other[1]}")

    def _lost(self, error: OSError) -> Exception:
        status = self.close()
        if isinstance(error, TimeoutError):
            return TimeoutError(
                f"A worker for {self._id} gave no answer in {self.link.timeout:g} s. "
                "If it is only slow, raise ACCEL_OPT_TIMEOUT."
            )
        if status < 0:
            return RuntimeError(f"A worker for {self._id} was ended by signal {-status} ({signal.strsignal(-status)}).")
        return RuntimeError(f"A worker for {self._id} ended with status {status}; see its output above.")

    def close(self) -> int:
        """Returns its exit status."""
        self.link.end.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_CLOSE)
        self._process.kill()
        return self._process.wait()


class RemoteEnvs:
    def __init__(self, settings: EnvSettings, seeds: Sequence[int]) -> None:
        self.count = len(seeds)
        self._workers: list[_Worker] = []
        try:
            for part in np.array_split(np.arange(self.count), min(settings.workers, self.count)):
                self._workers.append(_Worker(settings, part))
            for worker in self._workers:
                worker.write(json.dumps([settings.to_json(), [seeds[n] for n in worker.envs]]).encode())
            greetings = [_unpacked(worker.reply()["greeting"]) for worker in self._workers]
        except BaseException:
            self.close()
            raise
        for worker in self._workers:
            worker.link.timeout = timeout_seconds()
        self.spaces, self.time_limited = Spaces.from_json(greetings[0][0]), greetings[0][1]

    def reset(self) -> np.ndarray:
        return np.concatenate([worker.reply()["observations"] for worker in self._workers])

    def step(self, actions: np.ndarray) -> Step:
        for worker in self._workers:
            worker.write(save({"actions": actions[worker.envs]}))
        replies = [worker.reply() for worker in self._workers]
        observations, rewards, terminated, truncated = (np.concatenate([r[key] for r in replies]) for key in _ARRAYS)
        finals = {
            int(worker.envs[int(key)]): value
            for worker, reply in zip(self._workers, replies, strict=True)
            for key, value in reply.items()
            if key.isdigit()
        }
        reports = {
            int(worker.envs[int(place)]): report
            for worker, reply in zip(self._workers, replies, strict=True)
            if "reports" in reply
            for place, report in _unpacked(reply["reports"]).items()
        }
        ended = terminated | truncated
        return Step(observations, rewards, terminated, truncated, finals, rewards, ended, ended, reports)

    def retrace(self, plans: Plans) -> Outcomes:
        for worker in self._workers:
            own = {place: plans[n] for place, n in enumerate(worker.envs.tolist()) if n in plans}
            seedings = np.array([(place, seeding) for place, (seeding, _) in own.items()], int)
            actions = {str(place): np.ascontiguousarray(plan[1]) for place, plan in own.items()}
            worker.write(save({"seedings": seedings} | actions))
        outcomes = {}
        for worker in self._workers:
            reply = worker.reply()
            for place, score in zip(reply["places"].tolist(), reply["scores"].tolist(), strict=True):
                outcomes[int(worker.envs[place])] = reply[str(place)], score
        return outcomes

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def serve(descriptor: int, parent: int | None) -> None:
    """A worker's life. It ends when its rank closes the socket; and when that dies, even if an environment hangs."""
    if parent:
        signal_when_orphaned(signal.SIGKILL, parent)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # Sent to the whole group, they ask the rank to stop in order.
    os.set_inheritable(descriptor, False)  # A simulator's own process would keep the socket open after this one died.
    link = _Link(socket.socket(fileno=descriptor), math.inf)
    with contextlib.suppress(_ClosedError):
        settings, seeds = json.loads(link.receive())
        envs = None
        try:
            envs = LocalEnvs(EnvSettings.from_json(settings), seeds, _beating(link))
            link.send(save({"greeting": _packed([envs.spaces.to_json(), envs.time_limited])}))
            _work(link, envs)
        except _ClosedError:
            pass
        except Exception as error:
            link.send(save({"error": _packed(_failure(error, made=bool(envs)))}))
        finally:
            if envs:
                envs.close()


def _beating(link: _Link) -> Callable[[], None]:
    """A function to call between calls into environments."""
    gap, last = timeout_seconds() / 8, time.monotonic()

    def beat() -> None:
        nonlocal last
        if (now := time.monotonic()) - last > gap:
            last = now
            link.send(b"")

    return beat


def _failure(error: Exception, *, made: bool) -> list[str | int]:
    """What ``_Worker.reply`` raises again."""
    if isinstance(error, UnfitValueError):
        return ["unfit", error.what, error.why, error.env]
    if isinstance(error, DataError):
        return ["data", str(error)]
    if isinstance(error, ValueError) and not made:
        return ["making", _user_code.described(error)]
    with contextlib.suppress(OSError):
        traceback.print_exc()
    return ["other", f"{type(error).__name__}: {error}{_user_code.place_of(error)}"]


def _work(link: _Link, envs: LocalEnvs) -> None:
    reply = {"observations": envs.reset()}
    while True:
        link.send(save(reply))
        reply = _answer(envs, load(link.receive()))


def _answer(envs: LocalEnvs, request: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if "seedings" in request:
        found = envs.retrace({n: (seeding, request[str(n)]) for n, seeding in request["seedings"].tolist()})
        reply = {"places": np.array(list(found), int), "scores": np.array([score for _, score in found.values()])}
        return reply | {str(n): np.array(observation, order="C") for n, (observation, _) in found.items()}
    step = envs.step(request["actions"])
    reply = {key: getattr(step, key) for key in _ARRAYS} | {str(n): final for n, final in step.finals.items()}
    return reply | {"reports": _packed(step.reports)} if step.reports else reply
