"""Seeded damage to bytes, text and JSON. FUZZ_SCALE multiplies the number of cases, and FUZZ_SEED gives others."""

import copy
import os
import random

INTEGERS = [0, 1, -1, 2, 255, 2**31 - 1, 2**31, 2**53, 2**62 - 1, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e38, 1e308, float("inf"), float("nan")]
_VALUES = [*INTEGERS, *FLOATS, 10**400, None, True, "", "1", "..", "../x", "/", "\0", "\ud800", "x" * 300, [], [1], {}]
_VALUES += [{"": 1}, {"team": {}}]


def cases(count):
    """A generator for each case, so that one can be repeated by its number."""
    seed = os.environ.get("FUZZ_SEED", "0")
    return (random.Random(f"{seed} {number}") for number in range(count * int(os.environ.get("FUZZ_SCALE", "1"))))


def of_sequence(rng, data, pieces):
    """Bytes or text, with spans cut, doubled or replaced by one of ``pieces``."""
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        end = rng.choice([start, start + 1, start + rng.randint(0, 8), len(data)])
        data = data[:start] + rng.choice([data[:0], data[start:end] * 2, *rng.choices(pieces, k=3)]) + data[end:]
    return data


def of_bytes(rng, data):
    noise = [rng.randbytes(rng.choice([1, 1, 2, 8])) for _ in range(4)]
    return of_sequence(rng, data, [*noise, b"\xff" * 8, b"[" * 5000, b"9" * 5000])


def of_json(rng, data):
    """A copy in which one value, at any depth, is replaced, removed or renamed."""
    if not (isinstance(data, dict) and data) or rng.random() < 0.05:
        return copy.deepcopy(rng.choice(_VALUES))
    data, key, choice = dict(data), rng.choice(sorted(data)), rng.random()
    if choice < 0.7:
        data[key] = of_json(rng, data[key])
    elif choice < 0.85:
        del data[key]
    else:
        data[rng.choice([value for value in _VALUES if isinstance(value, str)])] = data.pop(key)
    return data
