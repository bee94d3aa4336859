"""The shipped configs, installed as accel_opt.configs."""
