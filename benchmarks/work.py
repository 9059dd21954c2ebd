"""What a warm contender hands to its worker."""

from collections.abc import Callable

Work = Callable[[], float]  # does some work, and returns how many units it was


def repeated(action: Callable[[], object], times: int, units: int = 1) -> Work:
    def work() -> float:
        for _ in range(times):
            action()
        return times * units

    return work
