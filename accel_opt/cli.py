"""The command line. Heavy imports wait until a command needs them, so that --help is quick."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import click

import accel_opt

_INTERRUPTED = 130


@click.group()
@click.version_option(accel_opt.__version__, prog_name="accel-opt")
def main() -> None:
    """Train reinforcement-learning agents on one process or, under mpirun, on many."""


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    from accel_opt.experiment.config import ConfigError

    # As with `python -m`, so that env.id can name a module in the working folder.
    sys.path.append(str(Path.cwd()))
    try:
        yield
    except ConfigError as error:
        raise click.ClickException(str(error)) from error


@main.command()
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--out", type=click.Path(path_type=Path), help="The run's folder. Default: a new one under runs/.")
@click.option("--progress/--no-progress", default=None, help="Draw a progress bar. Default: on a terminal.")
def train(config: str, overrides: tuple[str, ...], out: Path | None, progress: bool | None) -> None:
    """Train from CONFIG, a YAML file or the name of a shipped config."""
    with _plain_errors():
        from accel_opt.experiment import display
        from accel_opt.experiment.config import load_config

        settings = load_config(config, overrides)

        from accel_opt.experiment.training import Run

        run = Run(settings, Path(config).stem, out)
    if run.world.rank:
        run.train()
        return
    click.echo(f"Training on {run.world.size} x {run.world.device.platform}, into {run.folder.path}")
    with display.progress(settings.total_steps, progress) as show:
        summary = run.train(show)
    score = summary["eval_return_mean"]
    result = "" if score is None else f", greedy return {score:.1f}"
    click.echo(f"{summary['status'].capitalize()}: {summary['steps']:,} steps in {summary['seconds']:.1f} s{result}")
    if summary["status"] != "done":
        sys.exit(_INTERRUPTED)


@main.command()
def configs() -> None:
    """List the shipped configs."""
    from accel_opt.experiment.config import shipped

    click.echo("\n".join(sorted(shipped())))
