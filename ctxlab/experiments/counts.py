"""The check on every count that a reader gives an experiment."""

from numbers import Integral


def check_counts(**counts: object) -> None:
    """Refuse a count such as 1.5 or "2" by name, before it fails somewhere that explains nothing."""
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
            raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}.")
