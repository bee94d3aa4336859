"""Groups of environments behind one interface: in this process, in worker processes, or in ale-py's threads."""

from collections.abc import Sequence

from accel_opt.rl.envs.atari import AtariEnvs
from accel_opt.rl.envs.interface import Envs
from accel_opt.rl.envs.local import LocalEnvs
from accel_opt.rl.envs.remote import RemoteEnvs
from accel_opt.rl.settings import EnvSettings


def make_groups(settings: EnvSettings, seeds: Sequence[int], *, training: bool = True) -> list[Envs]:
    """An environment for each seed: in one group, or with ``overlap`` in two that take turns."""
    halves = 2 if settings.overlap and len(seeds) > 1 else 1
    parts = [seeds[len(seeds) * n // halves : len(seeds) * (n + 1) // halves] for n in range(halves)]
    if settings.is_atari:
        return [AtariEnvs(settings, part, training) for part in parts]
    if settings.workers:
        return [RemoteEnvs(settings, part, settings.workers // halves) for part in parts]
    return [LocalEnvs(settings, seeds)]
