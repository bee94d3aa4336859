"""Groups of environments behind one interface: in this process, in worker processes, or in ale-py's threads."""

from collections.abc import Sequence

from accel_opt.rl.envs.atari import AtariEnvs
from accel_opt.rl.envs.interface import Envs
from accel_opt.rl.envs.local import LocalEnvs
from accel_opt.rl.envs.remote import RemoteEnvs
from accel_opt.rl.settings import EnvSettings


def make_envs(settings: EnvSettings, seeds: Sequence[int], *, training: bool = True) -> Envs:
    """An environment for each seed. Unless ``training``, only the first game of each counts."""
    if settings.is_atari:
        return AtariEnvs(settings, seeds, training)
    return RemoteEnvs(settings, seeds) if settings.workers else LocalEnvs(settings, seeds, once=not training)
