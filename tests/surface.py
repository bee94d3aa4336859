"""Lists the public surface. ``python -m tests.surface > tests/surface.txt`` records a deliberate addition to it."""

import ast
import inspect
import json
import re
import typing

import click

import accel_opt as ao
from accel_opt.backprop.graddrop import GradDrop
from accel_opt.cli import main
from accel_opt.experiment import loading
from accel_opt.experiment.config import Config
from accel_opt.experiment.sweep.schema import SweepFile
from accel_opt.optim import rules
from accel_opt.optim.learner import Learner
from accel_opt.optim.statistics import Diversity, Statistics
from accel_opt.rl import memory, replay
from accel_opt.rl.settings.mistakes import sections_in, tag_of
from accel_opt.sync import World
from accel_opt.sync.stores import Staleness
from accel_opt.sync.stores.server import ServerSummary
from tests.ranks import ROOT

MODULES = {module: module.__all__ for module in (ao, ao.backprop, ao.graph, ao.nn, ao.schedules, replay)}
PROTOCOLS = ("__call__", "__enter__", "__len__")
#: Users get these from a call, and never make one.
RESULTS = {
    "ao.world()": World,
    "grad_drop()": GradDrop,
    "opt.learner()": Learner,
    "opt.statistics()": Statistics,
    "opt.gradient_diversity()": Diversity,
    "opt.staleness": Staleness,
    "server.summary()": ServerSummary,
}


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in ("accel_opt", "sync")


def signature(function):
    """Without annotations, whose spelling differs between versions of Python and numpy."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def attributes(kind):
    """Those that the class's own code gives its instances."""
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return {node.attr for node in stores if getattr(node.value, "id", None) == "self"}


def members(kind):
    family = list(filter(is_ours, kind.__mro__))
    names = {name for base in family for name in [*vars(base), *attributes(base), *inspect.get_annotations(base)]}
    for name in sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS):
        member = getattr(kind, name, None)
        yield f"  .{name}{signature(member) if callable(member) else ''}"


def python_name(name, thing):
    if not is_ours(thing):
        yield name
    elif not inspect.isclass(thing):
        yield name + signature(thing)
    elif issubclass(thing, Exception):
        yield f"{name}: {thing.__base__.__name__}"
    else:
        yield name + signature(thing)
        if "**options" in signature(thing):
            yield "  **options" + signature(next(base for base in thing.__mro__[1:] if "**" not in signature(base)))
        yield from members(thing)


def python_names():
    yield from (f"accel_opt.{name}" for name in vars(ao) if name == "__version__")
    for module, names in MODULES.items():
        for name in sorted(names):
            yield from python_name(f"{module.__name__}.{name}", getattr(module, name))
    for call, kind in RESULTS.items():
        yield f"The result of {call}"
        yield from members(kind)


def update_rules():
    for name, kind in sorted(rules.RULES.items()):
        yield name + signature(kind)


def commands():
    for name, command in [("", main), *sorted(main.commands.items())]:
        words = [
            parameter.human_readable_name
            if isinstance(parameter, click.Argument)
            else f"[{'|'.join(parameter.opts + parameter.secondary_opts)}]"
            for parameter in command.params
        ]
        yield " ".join(filter(None, ["accel-opt", name, *words]))


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for argument in typing.get_args(annotation) for choice in choices(argument)]


def keys(section, prefix=""):
    """With their defaults, since a run's fingerprint leaves those out: another default would be another run."""
    for name, field in section.model_fields.items():
        inner = list(sections_in(field.annotation))
        for kind in inner:
            tag = f"[{tag_of(kind)}]" if len(inner) > 1 else ""
            yield from keys(kind, f"{prefix}{name}{tag}.")
        if not inner:
            default = "" if field.is_required() else f" = {json.dumps(field.default)}"
            allowed = choices(field.annotation)
            yield f"{prefix}{name}{default}" + (f"  ({', '.join(map(str, allowed))})" if allowed else "")


def variables():
    """But for the one by which a sweep speaks to its trials."""
    source = "".join(file.read_text() for package in ("accel_opt", "sync") for file in (ROOT / package).rglob("*.py"))
    return sorted(set(re.findall(r'"(ACCEL_OPT_[A-Z_]+)"', source)) - {memory.SHARE})


def listing():
    sections = {
        "Python": python_names(),
        "Update rules": update_rules(),
        "Commands": commands(),
        "Config keys": keys(Config),
        "Sweep keys": keys(SweepFile),
        "Shipped configs": sorted(loading.shipped()),
        "Shipped sweeps": sorted(loading.shipped("sweeps")),
        "Environment variables": variables(),
    }
    return "\n\n".join("\n".join([f"# {title}", *lines]) for title, lines in sections.items())


if __name__ == "__main__":
    print(listing())
