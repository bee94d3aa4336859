"""The process that trains a group's trials. It keeps its program from one job to the next.

Its standard input is a socket. A job comes over it as a line of JSON, and a line goes back for each trial that ends.
"""

import contextlib
import gc
import json
import os
import socket
from pathlib import Path

from accel_opt.experiment.borrowing import borrowed_process, working_folder_on_path
from accel_opt.experiment.locks import Heartbeat
from accel_opt.experiment.stopping import stop_requests
from accel_opt.experiment.sweep.folder import TrialFolder
from accel_opt.experiment.sweep.together import Together


def main() -> None:
    sweep = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def report(folder: TrialFolder, status: int) -> None:
        with contextlib.suppress(OSError):  # The sweep may be gone, and the other trials must still save.
            sweep.sendall(json.dumps([folder.path.name, status]).encode() + b"\n")

    with working_folder_on_path(), borrowed_process(), stop_requests(interruptible=False) as signals:
        together = Together(signals, report)
        for line in sweep.makefile("rb"):
            job = json.loads(line)
            folders = [TrialFolder(Path(job["folder"], name)) for name in job["trials"]]
            heartbeat = Heartbeat(folders[0].output_file)
            together.train(folders, job["pause_at"])
            heartbeat.stop()
            if signals:
                break
    gc.freeze()  # Or Python spends half a second at exit collecting the libraries' objects.


if __name__ == "__main__":
    main()
