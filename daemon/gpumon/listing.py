"""Lists in messages, which stay short however many things there are to name."""

from collections.abc import Iterable


def some(items: Iterable[object], between: str = ", ", most: int = 8) -> str:
    """The first few, and the number of the rest."""
    every = list(map(str, items))
    more = [f"and {len(every) - most:,} more"] if len(every) > most else []
    return between.join(every[:most] + more)
