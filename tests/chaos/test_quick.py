"""A few real trials, and stand-ins for a run that show that each of the checks can fail."""

import dataclasses
import sys

import pytest

from tests.chaos import audit, campaign, processes, soak
from tests.chaos.arena import Arena, Rules
from tests.chaos.audit import Violation
from tests.chaos.layouts import LAYOUTS, Layout

pytestmark = pytest.mark.graphless


def test_two_ranks_come_through_nan_a_full_disk_a_kill_and_a_truncated_checkpoint(tmp_path):
    layout = dataclasses.replace(LAYOUTS["single"], ranks=2)
    names = ["nan-reward", "full-disk", "truncated-checkpoint"]
    tally = campaign.run(layout, names, 0, tmp_path / "home", Rules(timeout=60), rehearse=False)
    assert tally.trials == 3 and tally.resumptions >= 1 and tally.finished_runs >= 1


@dataclasses.dataclass(frozen=True)
class StandIn(Layout):
    def main_command(self, home, out):
        return [sys.executable, "-Sc", f"import mmap, os, sys, time\n{self.base}", out]


SEGMENT = """
with open(f"/dev/shm/accel-opt-chaos-{os.getpid()}", "w+b") as file:
    file.truncate(8)
    kept = mmap.mmap(file.fileno(), 8)
print("mapped", flush=True)
while not os.path.exists("seen"):
    time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("time.sleep(100)", "a hang"),
        ("os.fork() or (os.setsid(), time.sleep(100))", "left behind: .stranger"),
        (SEGMENT, "left behind: .*/dev/shm/accel-opt-chaos"),
        ("print(f'Training on 1 x cpu, into {sys.argv[1]}, from step 200')", "went on from step 200, not from 0"),
        ("os.makedirs(sys.argv[1] + '/checkpoints/step_1')", "is incomplete"),
        ("pass", "exited with 0 before the run was done"),
    ],
)
def test_a_planted_fault_is_caught_and_cleared_away(code, complaint, tmp_path):
    home, rules = tmp_path / "home", Rules(hang=0.2 if complaint == "a hang" else 60, linger=0.2)
    with pytest.raises(Violation, match=complaint), Arena(StandIn("", code, {}, ()), home, rules) as arena:
        arena.start()
        if code == SEGMENT:
            arena.wait(lambda: arena.output() and arena.processes(), "the segment")
            (home / "seen").touch()
        arena.settle()
    assert not processes.of(home) and not arena.disk.segments()


@pytest.mark.parametrize(("leak", "complaint"), [((2**15, 0, 0), "MiB"), ((0, 1, 0), "descr"), ((0, 0, 1), "threads")])
def test_steady_growth_is_caught_but_neither_warming_up_nor_a_passing_file(leak, complaint):
    flat = [(min(n, 40) * 2**20, 9 + n % 2, 5) for n in range(200)]
    soak.require_flat("rank", soak.growth(flat))
    leaking = [tuple(value + n * more for value, more in zip(row, leak, strict=True)) for n, row in enumerate(flat)]
    with pytest.raises(audit.Violation, match=complaint):
        soak.require_flat("rank", soak.growth(leaking))
