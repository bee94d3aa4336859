"""How a trial steers its environments, and counts their steps, in whichever process they are."""

import enum
import mmap
from pathlib import Path

#: Names the trial's folder. Every process of a trial inherits it, and so can be told from all others.
HOME = "CHAOS_HOME"


class Order(enum.IntEnum):
    NONE = 0
    NAN = 1
    RAISE = 3
    HANG = 4
    HANG_IN_C = 5
    LEAK = 6


def _number(index):
    return property(lambda self: self._numbers[index], lambda self, value: self._numbers.__setitem__(index, value))


class Switchboard:
    """A mapped file, which neither a full disk nor a limit on file sizes can block."""

    steps, microseconds_per_step, order, target, obeyed = map(_number, range(5))

    def __init__(self, home):
        path = Path(home, "switchboard")
        if not path.exists():
            path.write_bytes(bytes(40))
        with path.open("r+b") as file:
            self._numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
