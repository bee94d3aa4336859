"""The schema of a run's config, and what makes two configs the same run."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from accel_opt import _user_code
from accel_opt.optim.strategies import Async, Single, Sync
from accel_opt.rl.env_ids import caseless
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.fields import AnyCase, Count, Fraction, Integer, Many, Section, Whole

# Where a run computes and what it records. A resumed run may change these.
CIRCUMSTANCES: tuple[str, ...] = ("checkpoint.", "log.", "eval.", "device", "asynchronous.store")
CIRCUMSTANCES += ("sync.transport", "sync.sharded", "sync.check_every", "agent.clip_returns", "env.resume_seconds")
#: The keys of ``env`` whose ``auto`` means, in a run that has begun, what it began with.
AS_BEGUN = ("channels", "rescale_actions", "scale_parts", "factor_actions", "mask_actions", "strict")
# What a server and each of its workers may choose for themselves, beside the circumstances.
_A_WORKERS_OWN: tuple[str, ...] = ("seed", "strategy", "init_from", "sync.", "asynchronous.")
_A_WORKERS_OWN += tuple(f"env.{key}" for key in ("count", "workers", "on_device", *AS_BEGUN))


class ConfigError(ValueError):
    """The user has something to fix. The message says what, and needs no traceback."""


class InUseError(ConfigError):
    """Another process holds the run's folder."""

    #: The exit status that says so: EX_TEMPFAIL.
    STATUS = 75


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """What goes wrong before a run starts comes from its config or its machine."""
    try:
        yield
    except ConfigError:
        raise
    except (ValueError, RuntimeError, MemoryError, OSError) as error:
        raise ConfigError(_user_code.described(error)) from error


class CheckpointSettings(Section):
    every_steps: Count = 100_000
    """Steps between checkpoints. One more is saved at the end."""
    keep: Count = 3
    """How many of the latest to keep."""


class LogSettings(Section):
    every_steps: Count = 2000
    """Steps between rows of `metrics.jsonl`."""
    tensorboard: bool = False
    """Also write them for TensorBoard, into the run's `tensorboard/`. Needs the extra of that name."""


class EvalSettings(Section):
    episodes: Annotated[int, pydantic.Field(ge=0, le=1 << 20), Integer] = 20
    """Greedy episodes in an evaluation, such as the one at the end."""
    max_steps: Count | None = None
    """Score only so many steps of each episode. null: whole episodes."""
    every_steps: Count | None = None
    """Steps between evaluations during training, which also keep the best policy. null: only at the end."""

    @pydantic.model_validator(mode="after")
    def _plays(self) -> Self:
        if self.every_steps and not self.episodes:
            raise ValueError("every_steps has nothing to play: set eval.episodes to 1 or more")
        return self


class SyncSettings(Section):
    transport: Annotated[Literal["auto", "xla", "host", "shared_memory", "hierarchical", "mpi"], AnyCase] = "auto"
    """How gradients travel between the ranks."""
    sharded: bool | None = None
    """Whether each rank updates only its own chunk. null: where that is faster."""
    wire_dtype: Annotated[Literal["bfloat16"] | None, AnyCase] = None
    """`bfloat16` rounds the gradients that ranks send, with error feedback."""
    accumulate: Many = 1
    """Gradients that are averaged into one update."""
    check_every: Count | None = 1000
    """Updates between checks that the replicas agree. null: never."""


class AsyncSettings(Section):
    n_update_chunks: Count = 3
    """The pieces of the central vector, each with its own lock."""
    store: Annotated[Literal["auto", "shared_memory", "server"], AnyCase] = "auto"
    """auto is shared memory on one node, and a server across nodes."""
    max_staleness: Whole | None = None
    """Drop a push if more than this many others were applied since its worker's read."""
    sync_period: Many | None = None
    """Adam steps that a worker takes before each push."""
    elastic_period: Many | None = None
    """Local steps between exchanges of elastic averaging."""
    elastic_alpha: Fraction = 0.1
    """The share of the difference that such an exchange moves."""


class Config(AgentSettings):
    format: Literal[2] = 2
    """The version of this file format."""
    device: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"
    """auto is a GPU if JAX has one."""
    devices: Count = 1
    """Devices of this one process that share the environments and each batch. Under `mpirun` each rank has one."""
    init_from: Annotated[str, pydantic.Field(min_length=1)] | None = None
    """Begin with another run's parameters and normalizers: its folder, its `best/`, or one of its checkpoints."""
    sync: SyncSettings = SyncSettings()
    asynchronous: AsyncSettings = AsyncSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    eval: EvalSettings = EvalSettings()

    @pydantic.model_validator(mode="after")
    def _accumulates_under_sync(self) -> Self:
        if self.sync.accumulate > 1 and self.strategy in ("single", "async"):
            raise ValueError("sync.accumulate needs strategy sync or auto, which also run on one rank")
        return self

    def idle_keys(self, *, served: bool) -> dict[str, str]:
        """The keys that are set but would have no effect, each with what it needs. ``served``: with a server."""
        asynchronous, needs = served or self.strategy == "async", {}
        if not asynchronous:
            needs["asynchronous."] = "strategy=async, or a server"
        elif self.asynchronous.elastic_period is None:
            needs["asynchronous.elastic_alpha"] = "asynchronous.elastic_period"
        if asynchronous or self.strategy == "single":
            needs["sync."] = "strategy=sync or auto, without a server"
        return {key: need for key in self.non_defaults() for start, need in needs.items() if key.startswith(start)}

    def own_code(self) -> list[tuple[str, str]]:
        """Each ``module:name`` in it, after its key."""
        names = [("env.id", self.env.id), *(("env.wrappers", wrapper.name) for wrapper in self.env.wrappers)]
        names += [("agent.name", self.agent.name), ("network.builder", self.network.builder or "")]
        return [pair for pair in [*names, ("optimizer.update_method", self.optimizer.update_method)] if ":" in pair[1]]

    def fault_on(self, ranks: int, *, served: bool = False) -> str | None:
        """What keeps it from running on so many ranks."""
        for key, need in self.idle_keys(served=served).items():
            return f"{key} is set, but would have no effect: it needs {need}. Set that, or leave the key out."
        if self.strategy == "single" and ranks > 1:
            return f"strategy is single, but there are {ranks} ranks. Use sync or async."
        if self.devices > 1 and (served or self.strategy == "async" or isinstance(self.sync_strategy(ranks), Sync)):
            return (
                f"devices is {self.devices}, which is for one process that steps by itself. Leave it out to use "
                "several ranks, a server, strategy=sync or async, or sync.accumulate."
            )
        for key, name in self.own_code():
            if self.env.workers and key.startswith("env.") and name.startswith("__main__:"):
                return (
                    f"{key} is {name}, which is defined in this script or notebook, where no process of env.workers "
                    "could find it. Move it into a module, or set env.workers=0."
                )
        counts, divided = {"env.count": self.env.count}, ("batch_size", "minibatch_size")
        if ":" not in self.agent.name:
            counts |= {f"agent.{key}": value for key, value in self.agent if key in divided}
        for key, count in counts.items():
            if count < ranks and self.strategy != "async":
                return (
                    f"{key} is {count}, which cannot be divided among {ranks} ranks. "
                    f"Set {key}={ranks} or more, or use fewer ranks."
                )
        return None

    def sync_strategy(self, ranks: int) -> Sync | Single:
        wanted = self.strategy == "sync" or (self.strategy == "auto" and (ranks > 1 or self.sync.accumulate > 1))
        return Sync(**self.sync.model_dump()) if wanted else Single(devices=self.devices)

    def async_strategy(self, connect: str | None = None, keys: Path | None = None) -> Async:
        return Async(**self.asynchronous.model_dump(), connect=connect, keys=keys)

    def label(self, spaces: Spaces) -> str:
        """All that a server and its workers must have alike. Of ``AS_BEGUN``, it has what they come to."""
        values = by_dotted_key(self.model_dump(mode="json")) | {"env.id": caseless(self.env.id)}
        values = {key: value for key, value in values.items() if not key.startswith(CIRCUMSTANCES + _A_WORKERS_OWN)}
        values["env.rescale_actions"] = spaces.rescales_actions
        values["env.factor_actions"], values["env.mask_actions"] = bool(spaces.factors), spaces.mask is not None
        values["env.scale_parts"] = sorted({scale for _, scale in spaces.observation_scales})
        values["env.channels"] = None if self.network.conv == "none" else spaces.channels
        return "; ".join(f"{key}={_short(value)}" for key, value in sorted(values.items()))

    def continuing(self, stored: Self) -> Self:
        """With what the ``stored`` run began with in place of ``auto``, and with its quotes around words."""
        env = {key: getattr(stored.env, key) for key in AS_BEGUN if getattr(self.env, key) == "auto"}
        env |= {
            key: old for key in ("kwargs", "wrappers") if (old := getattr(stored.env, key)) == getattr(self.env, key)
        }
        sections = ("optimizer", "network", "agent")
        same = {key: old for key in sections if (old := getattr(stored, key)) == getattr(self, key)}
        return self.model_copy(update={"env": self.env.model_copy(update=env)} | same)

    def spellings(self) -> Iterator[Self]:
        """The configs that can continue a run of this one: itself, with any of ``AS_BEGUN`` at ``auto``."""
        for values in itertools.product(*({"auto", getattr(self.env, key)} for key in AS_BEGUN)):
            env = self.env.model_copy(update=dict(zip(AS_BEGUN, values, strict=True)))
            yield self.model_copy(update={"env": env})

    def non_defaults(self) -> dict[str, Any]:
        """The values that are not defaults, by dotted key. Keys that a later release adds do not change it."""
        return by_dotted_key(self.model_dump(mode="json", exclude_defaults=True))

    def identity(self) -> dict[str, Any]:
        """What stays the same as long as a run could be resumed, or extended."""
        kept = {key: value for key, value in self.non_defaults().items() if not key.startswith(CIRCUMSTANCES)}
        kept["env.id"] = caseless(self.env.id)
        # Single and sync take the same steps, and a run may resume on another number of ranks.
        return kept | {"strategy": "async" if self.strategy == "async" else None, "total_steps": None}

    def fingerprint(self) -> str:
        return digest(self.identity())

    def changes_from(self, earlier: Self) -> dict[str, tuple[Any, Any]]:
        """The old and new value of each key that keeps a run of ``earlier`` from going on with this config."""
        before, after = earlier.identity(), self.identity()
        keys = [key for key in before | after if (key in before, before.get(key)) != (key in after, after.get(key))]
        keys += ["total_steps"] * (self.total_steps < earlier.total_steps)
        old, new = (by_dotted_key(config.model_dump(mode="json")) for config in (earlier, self))
        return {key: (old.get(key), new.get(key)) for key in keys}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _short(value: object) -> str:
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= 200 else f"{text[:160]}... with the hash {digest(value)[:16]}"


def by_dotted_key(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in data.items():
        flat |= by_dotted_key(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
