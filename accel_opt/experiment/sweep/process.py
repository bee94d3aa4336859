"""One attempt at a trial: `accel-opt train` as a child process. Its settings reach it in a file, past no shell."""

import os
import shlex
import signal
import subprocess
import sys
import time

from accel_opt.experiment.config import ConfigError, InUseError
from accel_opt.experiment.locks import Pulse
from accel_opt.experiment.sweep.folder import Status, TrialFolder
from accel_opt.experiment.sweep.packing import Lease
from accel_opt.rl import memory
from accel_opt.sync import launcher, placement
from accel_opt.sync.ending import signal_when_orphaned

# Launchers pass this one on to their ranks and wait, whereas Open MPI follows SIGTERM with SIGKILL in a second.
_SAVE_AND_STOP = signal.SIGUSR1
# The ranks stay on this node and on the trial's cores, even inside an allocation or with more ranks than cores.
_LAUNCHER_DEFAULTS = {
    "HYDRA_LAUNCHER": "fork",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def find_mpirun() -> str:
    if found := launcher.which_mpirun():
        return found
    raise ConfigError("Trials of several ranks need mpirun. Load your cluster's MPI, or install the extra `mpich`.")


def environment(lease: Lease, ranks: int) -> dict[str, str]:
    variables = launcher.outside_the_job() if launcher.announced_size() else dict(os.environ)
    variables["PYTHONUNBUFFERED"] = "1"
    variables[memory.SHARE] = str(lease.memory)
    if lease.gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(lease.gpus)
    if lease.gpu_share:
        placement.share_gpu(lease.gpu_share, variables)
    return _LAUNCHER_DEFAULTS | variables if ranks > 1 else variables


def train_command(folder: TrialFolder, ranks: int) -> list[str]:
    command = [find_mpirun(), "-n", str(ranks)] if ranks > 1 else []
    command += [sys.executable, "-P", "-m", "accel_opt", "train", str(folder.config_file.absolute())]
    return [*command, "--out", str(folder.path.absolute())]


class Attempt:
    def __init__(self, folder: TrialFolder, ranks: int, lease: Lease) -> None:
        self.folder, self.lease, self._stopped = folder, lease, False
        self._earlier, self._pulse, self._stuck = folder.summary(), Pulse(folder.lock_file), False
        command, parent = train_command(folder, ranks), os.getpid()

        def prepare() -> None:
            signal.signal(_SAVE_AND_STOP, signal.SIG_DFL)
            os.sched_setaffinity(0, lease.cores)
            # Even a sweep that is killed outright leaves no trial training, and loses none of their steps.
            signal_when_orphaned(_SAVE_AND_STOP, parent)

        folder.forget_failure()
        with folder.output_file.open("a", encoding="utf-8", errors="replace") as output:
            place = f"cores {list(lease.cores)}" + (f", GPUs {list(lease.gpus)}" if lease.gpus else "")
            print(f"== {time.strftime('%F %T')}, {place}: {shlex.join(command)}", file=output, flush=True)
            # In a session of its own, a trial hears of Ctrl-C once, from the sweep.
            self._process = subprocess.Popen(
                command,
                env=environment(lease, ranks),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=prepare,
            )

    def stop(self) -> None:
        """Ask once for a checkpoint and an end."""
        if not self._stopped:
            self._stopped = True
            self._process.send_signal(_SAVE_AND_STOP)

    def kill(self) -> None:
        self._stopped = True
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)

    def outcome(self) -> Status | None:
        """None while the process lives."""
        code = self._process.poll()
        if code is None:
            if self._pulse.has_stopped():
                self._stuck = True
                self.kill()
            return None
        status, summary = self.folder.status(), self.folder.summary()
        if status.state == "done" or (summary and summary != self._earlier and status.state != "running"):
            return status
        if self._stopped and not self._stuck:
            return self.folder.progress("interrupted")
        if status.state == "running" and code == InUseError.STATUS:
            return status  # Another process got there first.
        if self._stuck:
            error = f"Killed after {self._pulse.limit:g} s without a sign of life (ACCEL_OPT_TIMEOUT)"
        elif code < 0:
            error = f"Ended by signal {-code} ({signal.strsignal(-code)})"
        else:
            error = self.folder.last_words() or f"Exit status {code}"
        try:
            self.folder.record_failure(error)
        except OSError as also:
            error += f" (not recorded: {also.strerror})"
        return self.folder.progress("failed", error)
