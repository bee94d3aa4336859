"""Reports on a folder of runs: learning curves, a ranking, and where the time went."""

from accel_opt.experiment.report.writing import Report, stored_settings, write_report

__all__ = ["Report", "stored_settings", "write_report"]
