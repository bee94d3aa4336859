"""Periods on a count that moves in jumps."""


def periods_passed(before: int, after: int, period: int) -> int:
    """How many multiples of ``period`` the count has passed. It may never be equal to any of them."""
    return after // period - before // period
