"""Finds the rows of one device or process without going through those of all the others."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


class RowIndex:
    """An index of a column of whole numbers. A look-up costs in proportion to the rows that it finds."""

    def __init__(self, column: NDArray[np.integer[Any]]) -> None:
        self._order = np.empty(0, np.intp)
        self._places = {int(key): slice(None) for key in column[:1]}
        if len(column) and (least := column.min()) != (most := column.max()):
            # numpy sorts small integers in linear time.
            small = (column - least).astype(np.min_scalar_type(int(most) - int(least)))
            self._order = np.argsort(small, kind="stable")
            small = small[self._order]
            starts = [0, *(np.flatnonzero(small[1:] != small[:-1]) + 1).tolist()]
            places = map(slice, starts, [*starts[1:], None])
            self._places = dict(zip(column[self._order[starts]].tolist(), places, strict=True))

    def rows(self, keys: Iterable[int]) -> NDArray[np.intp] | slice:
        """In the column's order. All of the rows come as a slice, so that taking them copies nothing."""
        places = [self._places[key] for key in set(keys) if key in self._places]
        if len(places) == len(self._places):
            return slice(None)
        if len(places) == 1:
            return self._order[places[0]]
        return np.sort(np.concatenate([self._order[:0], *(self._order[each] for each in places)]))
