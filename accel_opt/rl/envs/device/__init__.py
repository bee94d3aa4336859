"""Environments as pure JAX functions: Gymnasium's classic control, gymnax's, and a user's own."""

from accel_opt.rl.envs.device.checked import CheckedEnv
from accel_opt.rl.envs.device.loading import load, obstacle
from accel_opt.rl.envs.device_env import DeviceEnv, PyTree

__all__ = ["CheckedEnv", "DeviceEnv", "PyTree", "load", "obstacle"]
