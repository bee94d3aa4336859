"""The command line. Heavy imports wait until a command needs them, so that --help is quick."""

import atexit
import contextlib
import functools
import gc
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import accel_opt

if TYPE_CHECKING:
    from accel_opt.experiment.training import Run


@click.group()
@click.version_option(accel_opt.__version__, prog_name="accel-opt")
def main() -> None:
    """Train reinforcement-learning agents on one process or, under mpirun, on many."""
    atexit.register(gc.freeze)  # Or Python spends half a second at exit collecting JAX's and the library's objects.


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    from accel_opt.experiment.borrowing import working_folder_on_path
    from accel_opt.experiment.config import ConfigError, InUseError

    try:
        with working_folder_on_path():
            yield
    except InUseError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(error.STATUS) from error  # All ranks end so, and the launcher passes the status on.
    except ConfigError as error:
        raise click.ClickException(str(error)) from error


@contextlib.contextmanager
def _plain_failures() -> Iterator[None]:
    """Those of a run under way. For any other, as from a user's environment, the traceback helps."""
    from accel_opt.experiment.checkpoints import SaveError
    from accel_opt.rl.faults import DataError

    try:
        yield
    except (SaveError, DataError, accel_opt.NonFiniteError, accel_opt.RankError) as error:
        raise click.ClickException(str(error)) from error


def _run_options(command: Callable[..., None]) -> Callable[..., None]:
    folder = click.Path(path_type=Path)
    for option in [
        click.option("--keys", type=folder, help="A folder from `accel-opt keys`, for other users or machines."),
        click.option("--progress/--no-progress", default=None, help="Draw a progress bar. Default: on a terminal."),
        click.option("--out", type=folder, help="The run's folder. Default: one under runs/, named by the config."),
        click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]..."),
        click.argument("config"),
    ]:
        command = option(command)
    return command


def _report(summary: dict[str, Any]) -> None:
    from accel_opt.experiment import display
    from accel_opt.experiment.stopping import INTERRUPTED

    click.echo(display.ending(summary))
    if "best_steps" in summary:
        click.echo("Best: greedy return {best_eval_return_mean:.1f} at step {best_steps:,}".format(**summary))
    if summary["status"] != "done":
        click.echo("The same command resumes it.")
        raise SystemExit(INTERRUPTED)  # Every rank is ending in order, which sys.exit would turn into an abort.


def _say_finished(folder: Path) -> None:
    click.echo(f"{folder} holds this run, finished. A larger total_steps extends it, and another --out repeats it.")


@main.command()
@_run_options
@click.option("--connect", metavar="ADDRESS", help="Work for the server that `accel-opt serve` started there.")
@click.option(
    "--pause-at", metavar="STEPS", type=click.IntRange(1), help="Save and stop once so many steps are logged."
)
def train(
    config: str,
    overrides: tuple[str, ...],
    out: Path | None,
    progress: bool | None,
    keys: Path | None,
    connect: str | None,
    pause_at: int | None,
) -> None:
    """Train from CONFIG, a YAML file or the name of a shipped config. The same command again resumes the run."""
    with _plain_errors():
        from accel_opt.experiment.loading import load_config

        settings = load_config(config, overrides)

        from accel_opt.experiment.audience import pausing_at
        from accel_opt.experiment.calling import run_config

        with _plain_failures():
            display = functools.partial(_shown, progress)
            name, callback = Path(config).stem, pausing_at(pause_at)
            summary, _ = run_config(settings, name, out, display, callback=callback, connect=connect, keys=keys)
    if accel_opt.world().rank == 0:
        _report(summary)


@contextlib.contextmanager
def _shown(progress: bool | None, run: "Run") -> Iterator[Callable[[dict[str, Any]], None]]:
    from accel_opt.experiment import display
    from accel_opt.sync.ending import bound_the_exit

    if run.world.size > 1:
        atexit.register(bound_the_exit)
    if run.finished and run.world.rank == 0:
        _say_finished(run.folder.path)
    if run.finished or run.world.rank:
        yield lambda row: None
        return
    resuming = f", from step {run.steps:,}" if run.steps else ""
    click.echo(f"Training on {run.world.size} x {run.world.device.platform}, into {run.folder.path}{resuming}")
    if run.why_on_host:
        click.echo(f"The environments step on the host: {run.why_on_host}.")
    if run.world.size > 1:
        click.echo(f"Transport: {run.agent.optimizer.transport}")
    with display.progress(run.config.total_steps, progress) as show:
        yield show


@main.command()
@_run_options
@click.option("--bind", default="tcp://127.0.0.1:0", show_default=True, help="Where to listen. Port 0 is any free one.")
def serve(
    config: str, overrides: tuple[str, ...], out: Path | None, progress: bool | None, keys: Path | None, bind: str
) -> None:
    """Hold CONFIG's parameters for `train --connect` workers, until they have taken its total_steps."""
    with _plain_errors():
        from accel_opt.experiment import display
        from accel_opt.experiment.loading import load_config
        from accel_opt.experiment.serving import ServedRun

        settings = load_config(config, overrides)
        run = ServedRun(settings, Path(config).stem, out, bind, keys)
    if run.finished:
        _say_finished(run.folder.path)
        _report(run.serve())
        return
    resuming = f", from step {run.steps:,}" if run.steps else ""
    click.echo(f"Serving at {run.address} into {run.folder.path}{resuming}")
    with _plain_errors(), _plain_failures(), display.progress(settings.total_steps, progress) as show:
        summary = run.serve(show)
    click.echo("Workers: {workers_joined} joined, {workers_finished} finished, {workers_lost} lost".format(**summary))
    _report(summary)


@main.command()
@click.argument("sweep")
@click.option("--out", type=click.Path(path_type=Path), help="The sweep's folder. Default: runs/ and the file's name.")
@click.option("--dry-run", is_flag=True, help="Validate and list the trials, and start none.")
@click.option("--slurm", is_flag=True, help="Submit the trials to Slurm, and watch them.")
def sweep(sweep: str, out: Path | None, dry_run: bool, slurm: bool) -> None:
    """Run the trials of SWEEP, a YAML file or the name of a shipped sweep. The same command again finishes them."""
    with _plain_errors():
        from accel_opt.experiment.sweeping import run_sweep

        raise SystemExit(run_sweep(sweep, out, dry_run=dry_run, slurm=slurm))


@main.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--settings", "file", type=click.Path(path_type=Path), help="A YAML file. Default: the sweep's own.")
@click.option("--figure", "figures", metavar="NAME", multiple=True, help="Draw this logged figure by itself.")
@click.option("--x", type=click.Choice(["steps", "seconds"], case_sensitive=False), help="Draw those against this.")
@click.option(
    "--format",
    "formats",
    type=click.Choice(["pdf", "svg"], case_sensitive=False),
    multiple=True,
    help="Write the pictures so, besides PNG.",
)
@click.option("--score", metavar="NAME", help="Rank by this logged figure or key of the summary. Default: the return.")
@click.option("--goal", type=click.Choice(["max", "min"], case_sensitive=False), help="Which scores are better.")
def report(folder: Path, file: Path | None, **flags: str | tuple[str, ...] | None) -> None:
    """Rank and plot the runs in DIR: a sweep's folder, a folder of runs, or one run's. The files go into DIR.

    A flag replaces that key of the settings. --figure and --format may be repeated.
    """
    with _plain_errors():
        from accel_opt.experiment.report import stored_settings, write_report
        from accel_opt.experiment.report_settings import read_report_settings, validate_report_settings

        settings = read_report_settings(file) if file else stored_settings(folder)
        given = {key: value for key, value in flags.items() if value not in (None, ())}
        write_report(folder, validate_report_settings(settings.model_dump() | given, "The command line")).show()


def _stored_policy(command: Callable[..., None]) -> Callable[..., None]:
    which = click.Choice(["latest", "best"], case_sensitive=False)
    command = click.option("--which", type=which, default="latest", help="best needs eval.every_steps.")(command)
    return click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))(command)


@main.command("eval")
@_stored_policy
@click.option("--episodes", type=click.IntRange(1), help="Default: the run's eval.episodes.")
@click.option("--seed", type=click.IntRange(0), help="For the environments. Default: the run's.")
@click.option("--max-steps", type=click.IntRange(1), help="Count only so many steps. Default: eval.max_steps.")
@click.option("--video", type=click.Path(dir_okay=False, path_type=Path), help="Record one episode, as .mp4 or .gif.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def evaluate(
    run: Path,
    which: str,
    episodes: int | None,
    seed: int | None,
    max_steps: int | None,
    video: Path | None,
    as_json: bool,
) -> None:
    """Score the greedy policy of RUN: a run's folder, for its latest or its best, or a checkpoint's."""
    with _plain_errors(), _plain_failures():
        from accel_opt.experiment.scoring import score_checkpoint

        result = score_checkpoint(run, episodes, seed, video, max_steps, which)
    if accel_opt.world().rank:
        return
    scores = result["eval_returns"]
    text = (
        f"Step {result['steps']:,}: greedy return {result['eval_return_mean']:.1f} over {len(scores)} episodes, "
        f"from {min(scores):.1f} to {max(scores):.1f}"
    )
    click.echo(json.dumps(result) if as_json else text + (f"\nRecorded {video}" if video else ""))


@main.command()
@_stored_policy
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="policy.onnx", show_default=True)
def export(run: Path, which: str, out: Path) -> None:
    """Write the greedy policy of RUN as an ONNX model, from raw observations to the environment's actions."""
    with _plain_errors():
        from accel_opt.experiment import exporting

        steps = exporting.export(run, which, out)
    click.echo(f"Wrote {out}: the policy at step {steps:,}")


@main.command()
def doctor() -> None:
    """Check the graph library, the devices, MPI and its launcher, and say how to fix what fails."""
    from accel_opt.experiment.doctor import examine

    if not examine(click.echo):
        raise SystemExit(1)


@main.command()
@click.argument("folder", type=click.Path(path_type=Path))
def keys(folder: Path) -> None:
    """Make the keys that a server and its workers need if they differ in user or machine."""
    try:
        accel_opt.create_keys(folder)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"Pass --keys {folder} to `serve` and `train`. A worker needs only server.key and client.key_secret.")


@main.command()
@click.option("--sweeps", is_flag=True, help="List the shipped sweeps instead.")
def configs(sweeps: bool) -> None:
    """List the shipped configs."""
    from accel_opt.experiment import loading
    from accel_opt.experiment.sweep import plan

    click.echo("\n".join(sorted(plan.shipped() if sweeps else loading.shipped())))
