"""A count that compiled code can keep in 32 bits."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import jax

Word: TypeAlias = "jax.Array | np.ndarray"
# float32 holds each word exactly.
_BASE = 1 << 24


class Count(NamedTuple):
    """high·2²⁴ + low, in two int32. One alone would wrap within minutes on a GPU. ``int(count)`` is its value."""

    high: Word
    low: Word

    @classmethod
    def of(cls, value: int) -> "Count":
        return cls(*(np.array(word, np.int32) for word in divmod(value, _BASE)))

    def plus(self, amount: "Word | int") -> "Count":
        """``amount`` is below 2³⁰."""
        low: Any = self.low + amount
        return Count(self.high + (low >> 24), low & (_BASE - 1))

    def minus(self, value: float) -> Word:
        """The difference as a float. It is rounded only after subtracting, so it is exact where it is small."""
        high, low = divmod(value, _BASE)
        return (self.high.astype(np.float32) - float(high)) * _BASE + (self.low.astype(np.float32) - float(low))

    def exact(self) -> np.ndarray:
        """On the host, as int64."""
        return np.asarray(self.high, np.int64) * _BASE + np.asarray(self.low, np.int64)

    def __int__(self) -> int:
        return int(self.exact())
