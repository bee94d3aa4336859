"""The names of figures that first appear while an async run is going, such as an environment's own.

A ledger holds only numbers, and has a fixed length. So it has spare places, each with a name spelled in its peaks,
which an entry of zeros leaves as they are.
"""

import numpy as np

PLACES = 32
# A float64 holds six bytes exactly.
_BYTES_EACH, _WIDTH = 6, 11
MOST_BYTES = _BYTES_EACH * _WIDTH
LENGTH = PLACES * _WIDTH


def spelled(name: str, place: int) -> np.ndarray:
    """The peaks that give the place this name."""
    peaks, text = np.zeros((PLACES, _WIDTH)), name.encode().ljust(MOST_BYTES, b"\0")
    peaks[place] = [int.from_bytes(text[n : n + _BYTES_EACH]) for n in range(0, MOST_BYTES, _BYTES_EACH)]
    return peaks.ravel()


def read(peaks: np.ndarray) -> dict[int, str]:
    """By place. Workers that met a name at the same moment have each given it one."""
    rows = peaks.reshape(PLACES, _WIDTH)
    texts = {int(n): b"".join(int(x).to_bytes(_BYTES_EACH) for x in rows[n]) for n in np.flatnonzero(rows[:, 0])}
    return {place: text.rstrip(b"\0").decode(errors="replace") for place, text in texts.items()}
