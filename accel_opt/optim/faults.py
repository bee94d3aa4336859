"""The errors that stand for the faults in a learner's state."""

from accel_opt.graph import checks
from accel_opt.optim.state import Fault
from accel_opt.sync import RankError


class NonFiniteError(FloatingPointError):
    """Too many gradients in a row were NaN or infinite, or one is too large for the rule. None was applied."""


def error_for(fault: int, patience: int | None) -> Exception:
    if fault >= checks.FIRST_CODE:
        return checks.error_for(fault)
    errors = {
        Fault.COLLECTIVE: RankError("A sum between the ranks has failed, and no update was applied since."),
        Fault.OTHER_RANK: RankError("Another rank's state holds a fault, and no update was applied since."),
        Fault.REPLICAS: RankError(
            "The ranks hold different parameters, and no update was applied since. Between steps, every rank must "
            "change them alike: set them from one seed, or with ao.world().broadcast()."
        ),
        Fault.GRADIENT: NonFiniteError(
            f"{patience} gradients in a row were NaN or infinite, and none was applied. Check the inputs and "
            "the loss, or lower the learning rate. max_nonfinite sets this limit."
        ),
        Fault.OBSERVED: NonFiniteError(
            f"K-FAC's statistics were NaN or infinite for {patience} batches in a row, and none entered the "
            "factors. Check fisher_loss and the scale of the inputs. max_nonfinite sets this limit."
        ),
        Fault.OVERFLOW: NonFiniteError(
            "The gradient is finite, but its squares overflow the parameters' dtype, and the update rule may need "
            "them. No update was applied since. Set grad_norm_clip, or scale the loss down."
        ),
        Fault.DECOMPOSITION: NonFiniteError(
            "K-FAC's factors have no finite decomposition, and no update was applied since. Scale the inputs or "
            "fisher_loss down, or make the parameters float64."
        ),
        Fault.RATE: ValueError("The learning rate was not finite, and no update was applied since."),
        Fault.WEIGHT: ValueError(
            "The batches of one update differ beyond their first axis, so their rows do not tell what each weighs, "
            "and no update was applied since. Pass weight=, such as the number of terms in the loss's mean."
        ),
    }
    return errors.get(fault, RuntimeError(f"The state holds fault {fault}, and no update was applied since."))  # type: ignore[call-overload]
