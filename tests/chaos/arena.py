"""Starts a layout's commands, waits for them within a limit, and checks what they leave each time they end."""

import contextlib
import dataclasses
import itertools
import re
import shutil
import signal
import subprocess
import threading
import time

from tests import ranks
from tests.chaos import audit, disks, processes
from tests.chaos.audit import Violation, require
from tests.chaos.switchboard import HOME, Order, Switchboard

_GREETING = re.compile(r"^(?:Training on|Serving at) (\S+) .*?into (\S+?)(?:, from step ([\d,]+))?$", re.MULTILINE)
_WORKERS = 2

#: Once this is set, every arena clears up and raises.
called_off = threading.Event()


@dataclasses.dataclass(frozen=True)
class Rules:
    #: ACCEL_OPT_TIMEOUT for the runs.
    timeout: float = 5
    #: The seconds after which a wait counts as a hang, and a process that outlives its command as left over.
    hang: float = 150
    linger: float = 20
    #: Whether a trial gets its own mounts, which needs root.
    mount: bool = False


class Command:
    """Its output comes through a pipe, which no full disk affects."""

    def __init__(self, words, variables, cwd):
        self.output = ""
        self.process = subprocess.Popen(
            list(map(str, words)),
            env=variables,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        with self.process.stdout as stream:
            for line in stream:
                self.output += line

    @property
    def status(self):
        return self.process.poll()


class Arena:
    """One run, or sweep, at a time. It is started as often as it takes to finish, and then the next begins.

    Attributes:
        reference: By run folder's name, the result that a finished run must have. None: any.
        exact: Whether the faults so far allow that result.
        results: Those of the run that finished last.
    """

    def __init__(self, layout, home, rules, variables=None):
        home.mkdir(parents=True)
        self.layout, self.home, self.rules, self.variables = layout, home, rules, variables or {}
        self.board, self.disk = Switchboard(home), (disks.Mounted if rules.mount else disks.Limited)(home)
        self.out, self.commands, self.paused = self.disk.path / "out", [], None
        self.reference, self.results, self.exact, self.truncated, self.may_lag = None, {}, True, set(), False
        self.resumptions = self.finished_runs = self.identical_runs = 0
        #: The processes at the moment of a fault, the seconds from it to their end, and those that a start takes.
        self.victims, self.seconds_to_end, self.start_up = [], None, 0.0
        self.last_output, self.last_status = "", None
        self._pids, self._numbers, self._observed = set(), itertools.count(), 0.0

    def folders(self):
        return self.layout.run_folders(self.out)

    def processes(self, *roles):
        found = processes.of(self.home)
        self._pids.update(process.pid for process in found)
        self.disk.observe(found)
        return [process for process in found if process.role in roles or not roles]

    def start(self):
        self.board.order = Order.NONE
        self._expected = {folder: audit.last_complete(folder) for folder in self.folders()}
        self._offsets = {log: log.stat().st_size for log in self.out.glob("trials/*/output.log")}
        self.started, self.may_lag = time.monotonic(), False
        self._launch(self.layout.main_command(self.home, self.out))

    def _launch(self, words):
        variables = ranks.environment(**{HOME: self.home, "ACCEL_OPT_TIMEOUT": self.rules.timeout} | self.variables)
        self.commands.append(Command(self.disk.wrap(words), variables, self.home))

    def add_worker(self):
        address = _GREETING.search(self.commands[0].output)[1]
        self._launch(self.layout.worker_command(address, self.disk.path / f"workers/{next(self._numbers)}"))

    def _tend_the_server(self):
        """It waits for workers by design. It gets two at first, and another if all of them have failed."""
        server, *workers = self.commands
        if server.status is None and _GREETING.search(server.output):
            if not workers:
                for _ in range(_WORKERS):
                    self.add_worker()
            elif all(worker.status for worker in workers) and not self.paused and len(workers) < 2 * _WORKERS:
                self.add_worker()

    def output(self):
        """Since the start."""
        logs = [log.read_bytes()[self._offsets.get(log, 0) :] for log in self.out.glob("trials/*/output.log")]
        return "".join([*(command.output for command in self.commands), *(log.decode() for log in logs)])

    def under_way(self):
        """The run folders that are being trained, once every command has begun."""
        greeted = [match[2] for match in _GREETING.finditer(self.output())]
        if self.layout.command == "serve" and len(greeted) <= _WORKERS:
            return []
        return [folder for folder in self.folders() if str(folder) in greeted and not audit.summary(folder)]

    def has_ended(self):
        spared = self.paused and self.paused.pid
        return all(command.status is not None or command.process.pid == spared for command in self.commands)

    def wait(self, condition, what, nap=0.1):
        """True once the condition holds, or False if the commands end first."""
        deadline = time.monotonic() + self.rules.hang
        while not (called_off.is_set() or condition()):
            if self.has_ended():
                return False
            require(time.monotonic() < deadline, f"a hang: waited {self.rules.hang:g} s for {what}")
            if self.layout.command == "serve":
                self._tend_the_server()
            if time.monotonic() - self._observed > 0.5:
                self._observed = time.monotonic()
                self.processes()
            time.sleep(nap)
        if called_off.is_set():
            raise InterruptedError("The trials were called off.")
        return True

    def wait_for_steps(self, count, meanwhile=lambda: None):
        goal = self.board.steps + count
        return self.wait(lambda: meanwhile() or self.board.steps >= goal, f"{count} more steps")

    def is_done(self):
        return bool(self.folders()) and all(audit.summary(f).get("status") == "done" for f in self.folders())

    def wait_for_the_end(self):
        """A paused process stays so, unless it is one of the commands, and the last of them."""
        self.board.microseconds_per_step = 0
        self.wait(bool, "the commands to end")
        paused, self.paused = self.paused, None
        if paused and paused.pid in [command.process.pid for command in self.commands]:
            paused.signal(signal.SIGCONT)
            self.wait(bool, "the commands to end after a pause")
        deadline = time.monotonic() + self.rules.linger
        while left := self.processes() or self.disk.segments() + processes.system_v_segments(self._pids):
            require(time.monotonic() < deadline, f"left behind: {left}")
            time.sleep(0.05)
        for command in self.commands:
            command.reader.join(self.rules.linger)

    def settle(self):
        """Wait for the end, and check the folders. Returns whether the run has finished."""
        self.wait_for_the_end()
        for match in _GREETING.finditer(self.output()):
            for folder in (folder for folder in self.folders() if str(folder) == match[2]):
                steps, expected = int((match[3] or "0").replace(",", "")), self._expected.get(folder, 0)
                require(steps == expected, f"{folder} went on from step {steps}, not from {expected}")
                self.resumptions += steps > 0
        for folder in self.folders():
            audit.require_sound(folder, self.truncated, self._expected.get(folder, 0), self.may_lag)
        done = self.is_done()
        require(done or self.commands[0].status != 0, "the command exited with 0 before the run was done")
        self.last_output, self.last_status = self.output(), self.commands[0].status
        if done:
            self._close_the_run()
        self.commands = []
        return done

    def _close_the_run(self):
        for folder in self.folders():
            reference = self.reference[folder.name] if self.reference and self.exact else None
            audit.require_finished(folder, reference)
            self.finished_runs, self.identical_runs = self.finished_runs + 1, self.identical_runs + bool(reference)
        self.results = {folder.name: audit.result(folder) for folder in self.folders()}
        self.exact, self.truncated = True, set()
        for folder in self.disk.path.iterdir():
            if folder.is_dir():
                shutil.rmtree(folder)

    def finish(self):
        """With no further fault, the run must reach its end."""
        if not self.commands:
            self.start()
        require(self.settle() and self.last_status == 0, f"the run did not finish:\n{self.last_output[-3000:]}")

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        """Ends whatever is left of this arena. After a violation, the evidence stays in its folder."""
        while left := self.processes():
            for process in left:
                process.signal(signal.SIGKILL)
            time.sleep(0.05)
        for command in self.commands:
            command.process.wait()
        if isinstance(error, Violation):
            (self.home / "output.txt").write_text(self.output() if self.commands else self.last_output)
            with contextlib.suppress(OSError):
                shutil.copytree(self.out, self.home / "evidence")
        self.disk.close()
