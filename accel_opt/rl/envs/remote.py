"""Gymnasium environments in worker processes, for those that are slow to step.

A worker is a fresh interpreter, since forking is unsafe once JAX or MPI has started, and it sees neither the
launcher nor a GPU. It gets its settings as JSON, and trades safetensors over a socket pair.
"""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import connection

import numpy as np
from safetensors.numpy import load, save

from accel_opt.rl.envs.interface import Outcomes, Plans, Spaces, Step
from accel_opt.rl.envs.local import LocalEnvs
from accel_opt.rl.settings import EnvSettings
from sync.launcher import outside_the_job
from sync.waiting import timeout_seconds

_ARRAYS = ("observations", "rewards", "terminated", "truncated")


class _Worker:
    def __init__(self, settings: EnvSettings, seeds: Sequence[int]) -> None:
        self._id, self._timeout = settings.id, timeout_seconds()
        self.link, theirs = connection.Pipe()
        hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as remote; remote.serve({theirs.fileno()})"],
                env=outside_the_job() | hidden,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.link.send_bytes(json.dumps([settings.model_dump(), list(seeds)]).encode())

    def read(self) -> bytes:
        try:
            if self.link.poll(self._timeout):
                return self.link.recv_bytes()
        except (EOFError, ConnectionError):
            status = self._process.wait(self._timeout)
            raise RuntimeError(f"A worker for {self._id} ended with status {status}; see its output above.") from None
        raise TimeoutError(f"A worker for {self._id} gave no answer in {self._timeout:g} s (ACCEL_OPT_TIMEOUT).")

    def close(self) -> None:
        self.link.close()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class RemoteEnvs:
    def __init__(self, settings: EnvSettings, seeds: Sequence[int], workers: int) -> None:
        self.count = len(seeds)
        self._parts = np.array_split(np.arange(self.count), min(workers, self.count))
        self._workers = [_Worker(settings, [seeds[n] for n in part]) for part in self._parts]
        replies = [json.loads(worker.read()) for worker in self._workers]
        if error := next((reply for reply in replies if isinstance(reply, str)), None):
            self.close()
            raise ValueError(error)
        self.spaces = Spaces(**replies[0] | {"observation_shape": tuple(replies[0]["observation_shape"])})

    def reset(self) -> np.ndarray:
        return np.concatenate([load(worker.read())["observations"] for worker in self._workers])

    def send(self, actions: np.ndarray) -> None:
        for worker, part in zip(self._workers, self._parts, strict=True):
            worker.link.send_bytes(save({"actions": actions[part]}))

    def receive(self) -> Step:
        replies = [load(worker.read()) for worker in self._workers]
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
                    worker.link.send_bytes(save(request))
                    reply = load(worker.read())
                    outcomes[n] = reply["observation"], float(reply["score"])
        return outcomes

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def serve(descriptor: int) -> None:
    """A worker's life. It ends when its rank closes the socket, or dies."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # Sent to the whole group, they ask the rank to stop in order.
    link = connection.Connection(descriptor)
    settings, seeds = json.loads(link.recv_bytes())
    try:
        envs = LocalEnvs(EnvSettings(**settings), seeds)
    except ValueError as error:
        link.send_bytes(json.dumps(str(error)).encode())
        return None
    link.send_bytes(json.dumps(dataclasses.asdict(envs.spaces)).encode())
    reply = {"observations": envs.reset()}
    while True:
        try:
            link.send_bytes(save(reply))
            request = load(link.recv_bytes())
        except (EOFError, ConnectionError):
            return envs.close()
        reply = _answer(envs, request)


def _answer(envs: LocalEnvs, request: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if "retrace" in request:
        n, seeding = request["retrace"].tolist()
        observation, score = envs.retrace({n: (seeding, request["actions"])})[n]
        return {"observation": observation.copy(), "score": np.array(score)}
    envs.send(request["actions"])
    step = envs.receive()
    return {key: getattr(step, key) for key in _ARRAYS} | {str(n): final for n, final in step.finals.items()}
