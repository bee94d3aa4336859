"""The process that trains a group's trials. It keeps its program from one job to the next.

Its standard input is a socket. A job comes as a line of JSON, and a line goes back as each trial begins and ends.
"""

import contextlib
import gc
import json
import os
import resource
import socket
import sys
from pathlib import Path

from accel_opt.experiment.borrowing import borrowed_process, working_folder_on_path
from accel_opt.experiment.locks import Heartbeat
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.sweep.folder import TrialFolder
from accel_opt.experiment.sweep.together import Together


def _print_to(folder: TrialFolder) -> None:
    with folder.output_file.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)


def main() -> None:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))  # Each trial under way holds some open.
    sweep = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def report(folder: TrialFolder, status: int | None) -> None:
        with contextlib.suppress(OSError):  # The sweep may be gone, and the other trials must still save.
            sweep.sendall(json.dumps([folder.path.name, status]).encode() + b"\n")

    with working_folder_on_path(), borrowed_process(), stop_requests(interruptible=False) as signals:
        together = Together(signals, report, _print_to)
        for line in sweep.makefile("rb"):
            job = json.loads(line)
            folders = [TrialFolder(Path(job["folder"], name)) for name in job["trials"]]
            heartbeat = Heartbeat(folders[0].output_file)
            together.train(folders, job["pause_at"])
            heartbeat.stop()
            gc.freeze()  # What is left is the libraries' and the program's, and need not be searched for garbage again.
            if signals:
                break


if __name__ == "__main__":
    main()
