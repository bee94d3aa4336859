"""Gymnasium environments in worker processes, for those that are slow to step.

A worker is a fresh interpreter, since forking is unsafe once JAX or MPI has started, and it sees neither the
launcher nor a GPU. It gets its settings as JSON, and trades safetensors over a socket pair.
"""

import contextlib
import dataclasses
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence

import numpy as np
from safetensors.numpy import load, save

from accel_opt.rl.envs.interface import Outcomes, Plans, Spaces, Step
from accel_opt.rl.envs.local import LocalEnvs
from accel_opt.rl.settings import EnvSettings
from accel_opt.sync.ending import signal_when_orphaned
from accel_opt.sync.launcher import outside_the_job
from accel_opt.sync.waiting import LONGEST_GAP, Stopwatch, start_up_seconds, timeout_seconds

_ARRAYS = ("observations", "rewards", "terminated", "truncated")
_SECONDS_TO_CLOSE = 2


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
                    raise ConnectionResetError
                rest = rest[count:]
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
    def __init__(self, settings: EnvSettings) -> None:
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

    def read(self) -> bytes:
        try:
            return self.link.receive()
        except (ConnectionError, TimeoutError) as error:
            raise self._lost(error) from None

    def reply(self) -> dict[str, np.ndarray]:
        if "error" in (reply := load(self.read())):
            raise RuntimeError(f"A worker for {self._id} raised {reply['error'].tobytes().decode()}")
        return reply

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
    def __init__(self, settings: EnvSettings, seeds: Sequence[int], workers: int) -> None:
        self.count = len(seeds)
        self._parts = np.array_split(np.arange(self.count), min(workers, self.count))
        self._workers: list[_Worker] = []
        try:
            self._workers.extend(_Worker(settings) for _ in self._parts)
            for worker, part in zip(self._workers, self._parts, strict=True):
                worker.write(json.dumps([settings.model_dump(), [seeds[n] for n in part]]).encode())
            replies = [json.loads(worker.read()) for worker in self._workers]
            if error := next((reply for reply in replies if isinstance(reply, str)), None):
                raise ValueError(error)
        except BaseException:
            self.close()
            raise
        for worker in self._workers:
            worker.link.timeout = timeout_seconds()
        spaces, self.time_limited = replies[0]
        self.spaces = Spaces(**spaces | {"observation_shape": tuple(spaces["observation_shape"])})

    def reset(self) -> np.ndarray:
        return np.concatenate([worker.reply()["observations"] for worker in self._workers])

    def send(self, actions: np.ndarray) -> None:
        for worker, part in zip(self._workers, self._parts, strict=True):
            worker.write(save({"actions": actions[part]}))

    def receive(self) -> Step:
        replies = [worker.reply() for worker in self._workers]
        observations, rewards, terminated, truncated = (np.concatenate([r[key] for r in replies]) for key in _ARRAYS)
        finals = {
            int(part[int(key)]): value
            for part, reply in zip(self._parts, replies, strict=True)
            for key, value in reply.items()
            if key.isdigit()
        }
        ended = terminated | truncated
        return Step(observations, rewards, terminated, truncated, finals, rewards, ended, ended)

    def retrace(self, plans: Plans) -> Outcomes:
        outcomes = {}
        for worker, part in zip(self._workers, self._parts, strict=True):
            for place, n in enumerate(part.tolist()):
                if n in plans:
                    seeding, actions = plans[n]
                    request = {"retrace": np.array([place, seeding]), "actions": np.ascontiguousarray(actions)}
                    worker.write(save(request))
                    reply = worker.reply()
                    outcomes[n] = reply["observation"], float(reply["score"])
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
    with contextlib.suppress(ConnectionError):
        settings, seeds = json.loads(link.receive())
        try:
            envs = LocalEnvs(EnvSettings(**settings), seeds, watched=False)  # The rank keeps watch.
        except Exception as error:
            if not isinstance(error, ValueError):
                traceback.print_exc()
            link.send(json.dumps(str(error) if isinstance(error, ValueError) else _described(error)).encode())
            return
        with contextlib.closing(envs):
            link.send(json.dumps([dataclasses.asdict(envs.spaces), envs.time_limited]).encode())
            _work(link, envs)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _work(link: _Link, envs: LocalEnvs) -> None:
    request = None
    while True:
        try:
            reply = {"observations": envs.reset()} if request is None else _answer(envs, request)
        except Exception as error:
            with contextlib.suppress(OSError):
                traceback.print_exc()
            link.send(save({"error": np.frombuffer(_described(error).encode(errors="replace"), np.uint8)}))
            sys.exit(1)
        link.send(save(reply))
        request = load(link.receive())


def _answer(envs: LocalEnvs, request: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if "retrace" in request:
        n, seeding = request["retrace"].tolist()
        observation, score = envs.retrace({n: (seeding, request["actions"])})[n]
        return {"observation": observation.copy(), "score": np.array(score)}
    envs.send(request["actions"])
    step = envs.receive()
    return {key: getattr(step, key) for key in _ARRAYS} | {str(n): final for n, final in step.finals.items()}
