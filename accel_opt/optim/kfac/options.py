"""K-FAC's hyperparameters, checked."""

import dataclasses

from accel_opt import _checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    momentum: float
    clip_kl: float
    damping: float
    factored_damping: bool
    weight_decay: float
    rho: float
    kfac_update: int
    cold_iter: int
    cold_clip: float

    def __post_init__(self) -> None:
        if not isinstance(self.factored_damping, bool):
            raise ValueError(f"factored_damping must be True or False, not {self.factored_damping!r}.")
        checked = {
            "momentum": _checks.real("momentum", self.momentum, below=1),
            "clip_kl": _checks.real("clip_kl", self.clip_kl, positive=True),
            "damping": _checks.real("damping", self.damping, positive=True),
            "weight_decay": _checks.real("weight_decay", self.weight_decay),
            "rho": _checks.real("rho", self.rho, below=1),
            "kfac_update": _checks.count("kfac_update", self.kfac_update),
            "cold_iter": _checks.count("cold_iter", self.cold_iter, least=0),
            "cold_clip": _checks.real("cold_clip", self.cold_clip, positive=True),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
