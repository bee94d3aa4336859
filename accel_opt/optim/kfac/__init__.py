"""K-FAC (Martens and Grosse 2015), in the form that ACKTR uses (Wu et al. 2017)."""

from accel_opt.optim.kfac.layers import KfacLayer
from accel_opt.optim.kfac.optimizer import KfacOptimizer

__all__ = ["KfacLayer", "KfacOptimizer"]
