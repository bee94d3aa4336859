"""The errors for data that no right result can come from, and how a group raises them together."""

from accel_opt.rl.group import Group


class DataError(RuntimeError):
    """The run cannot go on with what an environment gave. Its state is sound, and can be saved."""


class UnfitError(DataError, FloatingPointError):
    """A reward or an observation is not a finite float32, or does not fit its space."""


def not_finite(value: float, *, is_observation: bool) -> tuple[str, str]:
    """What an environment gave, and why that is unfit."""
    return f"{'an observation with' if is_observation else 'the reward'} {value:g}", "is not a finite float32"


def unfit_message(who: str, what: str, why: str, step: int) -> str:
    return (
        f"{who} gave {what} at step {step:,}, which {why}. Nothing was learned from it. "
        "Fix the environment, or add a wrapper that does."
    )


def unfit_error(who: str, *, is_observation: bool, value: float, step: int) -> UnfitError:
    return UnfitError(unfit_message(who, *not_finite(value, is_observation=is_observation), step))


def raise_together(group: Group, error: DataError | None, name: str) -> None:
    """Collective. Every member raises the error of the first that has one."""
    own = None if error is None else [isinstance(error, UnfitError), str(error)]
    for is_unfit, message in filter(None, group.gather(own, name)):
        raise (UnfitError if is_unfit else DataError)(message) from None
