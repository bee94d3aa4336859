"""Packing, failures and Slurm's side, with a stand-in for `train` that starts in a moment."""

import io
import json
import os
import re
import shlex
import signal
import sys
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.console import Console

from accel_opt.cli import main
from accel_opt.experiment import locks, sweeping
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.locks import try_lock
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.sweep import local, process, slurm, slurm_job
from accel_opt.experiment.sweep.board import Board
from accel_opt.experiment.sweep.folder import Status, SweepFolder
from accel_opt.experiment.sweep.packing import Machine
from accel_opt.experiment.sweep.plan import load_plan
from accel_opt.rl import memory
from accel_opt.sync.placement import allowed_cores

pytestmark = pytest.mark.graphless

# What it does is the value of env.kwargs.act.
TRAIN = """
import json, os, pathlib, re, signal, sys, time
out = pathlib.Path(sys.argv[1])
act = re.search(r"act: (\\w+)", (out / "trial.yaml").read_text())[1]
seen = {"act": act, "cores": sorted(os.sched_getaffinity(0)), "env": dict(os.environ), "pid": os.getpid()}
with open("starts", "a") as file:
    print(json.dumps(seen), file=file)

def end(status, code, **more):
    (out / "config.yaml").write_text((out / "trial.yaml").read_text())
    (out / "summary.json").write_text(json.dumps({"status": status, "steps": 9, "seconds": time.time(), **more}))
    sys.exit(code)

if os.path.exists("fixed"):
    end("done", 0)
if act == "raise":
    end("failed", 1, error="OSError: the simulator broke")
if act == "refuse":
    sys.exit("Error: no such simulator")
if act == "die":
    os.kill(os.getpid(), signal.SIGKILL)
if act == "stuck":
    os.kill(os.getpid(), signal.SIGSTOP)
if act == "late":  # Another process has taken the folder, and finishes the run.
    import fcntl
    fcntl.flock(lock := open(out / ".lock", "a"), fcntl.LOCK_EX)
    if os.fork():
        sys.exit(75)
    time.sleep(0.5)
if act.startswith("meet"):
    signal.alarm(100)
    while len(open("starts").readlines()) < 2:
        time.sleep(0.01)
if act in ("wait", "deaf"):
    (out / "metrics.jsonl").write_text('{"steps": 9}\\n')
    signal.signal(signal.SIGUSR1, signal.SIG_IGN if act == "deaf" else lambda *_: end("interrupted", 130))
    os.kill(os.getppid(), signal.SIGUSR1)
    time.sleep(100)
end("done", 0)
"""
# Slurm's commands, which log their arguments. The queue is a file.
SLURM = {
    "sbatch": """test -e refuse && { echo "Invalid partition" >&2; exit 1; }
        for word; do echo "$word"; done >arguments; env >variables; echo 2 projects left; echo '77;cluster'""",
    "squeue": 'test -n "$SQUEUE_PARTITION" || cat queue',
    "scontrol": 'echo "$@" >>scontrol',
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(process, "train_command", lambda folder, _: [sys.executable, "-Sc", TRAIN, str(folder.path)])
    monkeypatch.setattr(sweeping, "write_report", lambda path: type("Report", (), {"page": path, "notes": []}))
    Path("bin").mkdir()
    Path("queue").touch()
    for name, code in SLURM.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{code}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SQUEUE_PARTITION", "one without our jobs")


def write(acts, more=""):
    Path("sweep.yaml").write_text(f"base: ppo_cartpole\ngrid: {{env.kwargs.act: [{acts}]}}\n{more}")
    return load_plan("sweep.yaml")


def sweep(*options):
    return CliRunner().invoke(main, ["sweep", "sweep.yaml", "--out", "out", *options], catch_exceptions=False)


def starts():
    return [json.loads(line) for line in Path("starts").read_text().splitlines()] if Path("starts").exists() else []


def test_cores_and_gpus_are_never_lent_twice():
    machine = Machine([4, 5, 6, 7, 9], ["GPU-a", "GPU-b", "3"])
    pair, single = machine.lend(2, 2), machine.lend(1, 1)
    assert (pair.cores, pair.gpus, single.cores, single.gpus) == ((4, 5), ("GPU-a", "GPU-b"), (6,), ("3",))
    assert machine.lend(1, 1) is None and machine.lend(3, 0) is None
    assert machine.lend(2, 0).cores == (7, 9) and machine.full
    machine.take_back(pair)
    assert machine.lend(1, 1).gpus == ("GPU-a",)


def test_a_trial_larger_than_the_machine_runs_alone():
    machine = Machine([0, 1], ["0"])
    small = machine.lend(1, 0)
    assert machine.lend(4, 4) is None
    machine.take_back(small)
    large = machine.lend(4, 4)
    assert (large.cores, large.gpus, machine.full) == ((0, 1), ("0",), True)


def test_trials_that_share_gpus_spread_out_and_divide_the_memory():
    machine = Machine(range(9), ["0", "1"], trials_per_gpu=2)
    leases = [machine.lend(1, 1) for _ in range(5)]
    assert [lease and lease.gpus for lease in leases] == [("0",), ("1",), ("0",), ("1",), None]
    assert process.environment(leases[0], 1)["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.375"
    assert Machine(range(9), ["0"], trials_per_gpu=2).lend(3, 3).gpu_share == pytest.approx(1 / 6)


def test_each_trial_runs_on_what_it_was_lent(monkeypatch):
    cores = allowed_cores()[:2]
    monkeypatch.setattr(Machine, "here", lambda _: Machine(cores, ["GPU-a", "GPU-b"]))
    write("a, b")
    assert sweep().exit_code == 0
    places = sorted((start["act"], start["cores"], start["env"]["CUDA_VISIBLE_DEVICES"]) for start in starts())
    assert places == [("a", cores[:1], "GPU-a"), ("b", cores[-1:], "GPU-b" if len(cores) > 1 else "GPU-a")]


def test_trials_run_side_by_side_and_a_small_one_passes_one_that_does_not_fit(monkeypatch):
    monkeypatch.setattr(Machine, "here", lambda _: Machine([0, 1]))
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)  # This test may have been given only one core.
    zipped = "zip: {env.kwargs.act: [meet1, large, meet2], env.workers: [0, 1, 0]}"
    Path("sweep.yaml").write_text(f"base: ppo_cartpole\n{zipped}")
    assert sweep().exit_code == 0 and starts()[2]["act"] == "large"


def test_failures_stop_no_other_are_listed_with_their_logs_and_are_tried_again():
    write("raise, refuse, die, fine")
    result = sweep()
    assert result.exit_code == 1 and "4 trials: 1 done, 3 failed" in result.output
    listed = re.findall(r"Failed: \w+  act=(\w+) seed=0\n  (.*)\n  Log: (.*)\n", result.output)
    assert [entry[:2] for entry in listed] == [
        ("raise", "OSError: the simulator broke"),
        ("refuse", "Error: no such simulator"),
        ("die", "Ended by signal 9 (Killed)"),
    ]
    assert "no such simulator" in Path(listed[1][2]).read_text()
    assert "1 done, 3 failed" in sweep("--dry-run").output

    Path("fixed").touch()
    assert sweep().exit_code == 0
    assert sorted(start["act"] for start in starts()[4:]) == ["die", "raise", "refuse"]
    assert not list(Path("out").rglob("failure.json"))


def test_a_longer_grid_runs_only_what_is_new_and_a_shorter_one_removes_nothing():
    for acts in ["a, b", "c, b, a", "c"]:
        write(acts)
        assert sweep().exit_code == 0
    assert sorted(start["act"] for start in starts()) == ["a", "b", "c"]
    assert len(list(Path("out").rglob("summary.json"))) == 3


def test_a_trial_that_another_process_holds_is_waited_for(monkeypatch):
    plan = write("held, free")
    held = SweepFolder(Path("out")).trial(plan.trials[0].id)
    held.path.mkdir(parents=True)
    lock, look = try_lock(held.path / ".lock"), local.LocalRunner._look

    def finish_it_after_the_other(runner):
        if starts():
            held.write_summary({"status": "done", "steps": 9})
            lock.close()
        look(runner)

    monkeypatch.setattr(local.LocalRunner, "_look", finish_it_after_the_other)
    assert sweep().exit_code == 0 and [start["act"] for start in starts()] == ["free"]


def test_a_trial_that_another_process_takes_first_is_no_failure():
    write("late")
    assert sweep().exit_code == 0 and len(starts()) == 1


def test_a_trial_without_a_pulse_fails_whoever_holds_it_and_one_with_a_pulse_is_waited_for(monkeypatch):
    monkeypatch.setattr(locks, "start_up_seconds", lambda: 0.5)
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.02)
    monkeypatch.setattr(local, "_LOOK_SECONDS", 0.1)
    _, held, alive = (SweepFolder(Path("out")).trial(trial.id) for trial in write("stuck, held, alive").trials)
    held.path.mkdir(parents=True)
    run = RunFolder.claim(alive.path, "", load_config("ppo_cartpole"))
    threading.Timer(1.5, lambda: (run.write_summary({"status": "done", "steps": 9}), run.release())).start()
    with try_lock(held.lock_file):
        output = sweep().output
    assert "1 done, 2 failed" in output and "without a sign of life" in output and "stuck process holds" in output
    assert not any(Path(f"/proc/{start['pid']}").exists() for start in starts())


def test_a_second_ctrl_c_kills_a_trial_that_does_not_stop():
    write("deaf")
    ignoring, over = signal.signal(signal.SIGINT, signal.SIG_IGN), threading.Event()

    def press():
        while not over.wait(0.2):
            if starts():
                os.kill(os.getpid(), signal.SIGINT)

    presser = threading.Thread(target=press)
    presser.start()
    try:
        result = sweep()
    finally:
        over.set()
        presser.join()
        signal.signal(signal.SIGINT, ignoring)
    assert result.exit_code == 130 and "1 interrupted" in result.output
    assert not Path(f"/proc/{starts()[0]['pid']}").exists() and not list(Path("out").rglob("summary.json"))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("sweep.json", '{"format": 2}', "has format 2, not 1"),
        ("sweep.json", "{", "is damaged"),
        ("metrics.jsonl", "", "holds a single run"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(file, text, message):
    write("a")
    Path("out").mkdir()
    Path("out", file).write_text(text)
    result = sweep()
    assert result.exit_code == 1 and message in result.output
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [(file, text)]


def test_a_missing_gpu_and_a_launcher_around_the_sweep_are_refused(monkeypatch):
    write("a", "set: {device: gpu}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "JAX has none here" in sweep().output
    monkeypatch.setenv("PMI_SIZE", "2")
    assert "without mpirun" in sweep().output and not Path("out").exists()


def test_the_live_table_fits_the_terminal_and_shows_text_as_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    plan = write('"[red]\\e[2J' + "x" * 99 + '"', "seeds: 30")
    screen = io.StringIO()
    board = Board(plan, SweepFolder(Path("out")), Console(file=screen, force_terminal=True, width=80, height=10))
    with board.live():
        board.update(plan.trials[-1], Status("running", 1234, 56.78))
        board.draw()
        shown = screen.getvalue()
    lines = re.sub(r"\x1b\[[?0-9;]*[a-zA-Z]", "", shown).splitlines()
    assert "\x1b[2J" not in shown and len(lines) < 10 and max(map(len, lines)) <= 80
    assert re.match(rf"{plan.trials[-1].id} +running +1,234/100,000 +56.8 +act=\[red\]\\x1b", lines[-2])
    assert lines[-1] == "30 trials: 29 pending, 1 running"


def submit(monkeypatch):
    """Run the sweep until it has looked at its jobs once, and press Ctrl-C."""
    with monkeypatch.context() as patch:
        patch.setattr(Board, "draw", lambda _: os.kill(os.getpid(), signal.SIGINT))
        return sweep("--slurm")


def test_slurm_gets_an_array_without_pickles_or_values_and_never_gets_a_trial_twice(monkeypatch):
    more = "ranks: 2\ncores_per_rank: 3\nset: {device: gpu}\nslurm: {minutes: 30, options: {partition: a b, nice: 1}}"
    write("secret, other", more)
    assert submit(monkeypatch).exit_code == 130
    arguments = Path("arguments").read_text()
    wanted = "array=0-1%2 cpus-per-task=6 gpus-per-node=2 time=30 nice=1 requeue signal=B:USR1@90 partition='a b'"
    assert {f"--{flag}" for flag in shlex.split(wanted)} <= set(arguments.splitlines())
    assert "secret" not in arguments
    [batch] = Path("out/slurm").absolute().iterdir()
    command = shlex.split(re.search("--wrap=(.*)", arguments)[1])
    assert batch.suffix == ".json" and command == ["exec", sys.executable, "-P", "-m", slurm_job.__name__, str(batch)]

    name = re.search("--job-name=(.*)", arguments)[1]
    Path("queue").write_text(f"77 1 PENDING {name}\n78 N/A RUNNING some other job\n")
    result = submit(monkeypatch)
    assert "Submitted 1 " in result.output and "scancel 77" in result.output
    batches = sorted((json.loads(file.read_text()) for file in Path("out/slurm").glob("*.json")), key=len)
    assert batches[0] == batches[1][:1]


def test_the_jobs_that_version_0_1_submitted_are_watched_and_not_submitted_again(monkeypatch):
    [trial] = write("a").trials
    Path("out/slurm").mkdir(parents=True)
    Path("out/slurm/accel-opt-0123456789ab.json").write_text(f'[{{"id": "{trial.id}", "ranks": 1}}]')
    Path("out/slurm/70_submission.sh").touch()
    Path("queue").write_text("70 0 RUNNING accel-opt-0123456789ab\n")
    assert "scancel 70" in submit(monkeypatch).output and not Path("arguments").exists()


def test_a_sweeps_options_win_over_inherited_variables_and_the_sites_account_stays(monkeypatch):
    for name in ("JOB_NAME", "PARTITION", "EXPORT", "WAIT", "CLUSTERS", "ACCOUNT"):
        monkeypatch.setenv(f"SBATCH_{name}", "inherited")
    write("a", "slurm: {options: {partition: a b}}")
    submit(monkeypatch)
    [batch] = Path("out/slurm").glob("*.json")
    arguments, variables = (set(Path(name).read_text().splitlines()) for name in ("arguments", "variables"))
    assert {f"--job-name={batch.stem}", "--partition=a b", "--export=ALL"} <= arguments
    assert "SBATCH_ACCOUNT=inherited" in variables
    assert not {"SBATCH_WAIT=inherited", "SBATCH_CLUSTERS=inherited"} & variables


def test_slurms_refusal_and_a_job_that_vanishes_are_reported(monkeypatch):
    monkeypatch.setattr(slurm, "_SETTLE_SECONDS", 0)
    write("a")
    Path("refuse").touch()
    result = sweep("--slurm")
    assert result.exit_code == 1 and "Slurm refused the jobs (Invalid partition)" in result.output
    Path("refuse").unlink()
    result = sweep("--slurm")
    assert result.exit_code == 1 and "cancelled, or died" in result.output


@pytest.mark.parametrize(
    ("state", "steps_before", "requeued", "outcome"),
    [("RUNNING", 0, True, "interrupted"), ("COMPLETING", 0, False, "interrupted"), ("RUNNING", 9, False, "failed")],
    ids=["time is up", "cancelled or preempted", "no progress"],
)
def test_a_job_saves_on_notice_and_asks_to_be_queued_again(state, steps_before, requeued, outcome, monkeypatch):
    plan, folder = write("a, wait"), SweepFolder(Path("out"))
    trial = folder.trial(plan.trials[1].id)
    with folder.claimed(plan):
        trial.log({"steps": steps_before})
    Path("out/slurm").mkdir()
    Path("out/slurm/batch.json").write_text(json.dumps([{"id": trial.id, "ranks": 1} for trial in plan.trials]))
    for name, value in {"JOB_ID": "80", "ARRAY_JOB_ID": "77", "ARRAY_TASK_ID": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    Path("queue").write_text(f"80 {state}\n")
    assert slurm_job.main(Path("out/slurm/batch.json")) == 1
    assert trial.status().state == outcome
    assert [path.read_text() for path in Path().glob("scontrol")] == ["requeue 77_1\n"] * requeued


def test_trials_that_can_run_at_once_divide_the_memory(monkeypatch):
    shares = [Machine(range(8), memory=24e9).lend(2, 0, trials).memory for trials in (1, 3, 50)]
    assert shares == [24e9, 8e9, 6e9]
    monkeypatch.setenv(memory.SHARE, "1e6")
    with pytest.raises(MemoryError, match="Raise cores_per_rank"):
        memory.require_memory(2_000_000, "The replay", "")
