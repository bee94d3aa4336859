"""The errors that stand for the faults in a learner's state."""

from accel_opt.graph import checks
from accel_opt.optim.state import Fault
from accel_opt.sync import RankError


class NonFiniteError(FloatingPointError):
    """Too many gradients in a row were NaN or infinite. None of them was applied."""


def error_for(fault: int, patience: int | None) -> Exception:
    if fault >= checks.FIRST_CODE:
        return checks.error_for(fault)
    errors = {
        Fault.COLLECTIVE: RankError("A sum between the ranks has failed, and no update was applied since."),
        Fault.OTHER_RANK: RankError("Another rank's state holds a fault, and no update was applied since."),
        Fault.GRADIENT: NonFiniteError(
            f"{patience} gradients in a row were NaN or infinite, and none was applied. Check the inputs and "
            "the loss, or lower the learning rate. max_nonfinite sets this limit."
        ),
        Fault.OBSERVED: NonFiniteError(
            f"K-FAC's statistics were NaN or infinite for {patience} batches in a row, and none entered the "
            "factors. Check fisher_loss and the scale of the inputs. max_nonfinite sets this limit."
        ),
        Fault.RATE: ValueError("The learning rate was not finite, and no update was applied since."),
        Fault.WEIGHT: ValueError(
            "The batches of one update differ beyond their first axis, so their rows do not tell what each weighs, "
            "and no update was applied since. Pass weight=, such as the number of terms in the loss's mean."
        ),
    }
    return errors.get(fault, RuntimeError(f"The state holds fault {fault}, and no update was applied since."))  # type: ignore[call-overload]
