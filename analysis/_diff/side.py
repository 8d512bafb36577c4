"""One run's records of some taps, as `diff` needs them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd

from capture._analysis._columns import mode_numbers, numbers, of_text
from capture._analysis._diff.values import Fingerprint, Kept, Pieces
from capture._analysis._run import Run
from capture._core.record import MODES
from capture._store.dtypes import numpy_dtype
from capture._store.index import STATISTICS
from capture._store.trimmed import TrimmedError

STEP = ["tap", "mode", "step"]
RECORD = [*STEP, "call", "backward", "replica"]
#: A record's place in the order of computation. `seq` alone would do, but for replicas and restarts.
WHEN = ["after", "late", "attempt", "seq"]

T = TypeVar("T")


class Side:
    """`keys` has a row for each record of `selection`. Its `tap` is a position in `names`."""

    def __init__(self, run: Run, names: Sequence[str]) -> None:
        self.selection = run._select(names, {}, *STATISTICS)
        table, places = self.selection.table, {name: place for place, name in enumerate(names)}
        keys = {
            name: numbers(table, name) for name in ("step", "call", "backward", "replica", "attempt", "seq")
        }
        keys["tap"] = of_text(table, "name", lambda name: places.get(name, -1), np.int64)
        keys["mode"] = mode_numbers(table)
        keys["late"] = keys["mode"] != MODES.index("train")
        keys["after"] = np.where(keys["late"], numbers(table, "train_step"), keys["step"])
        self.keys = pd.DataFrame(keys)
        self.has_value = of_text(table, "kind", "stats".__ne__)
        self.has_fingerprint = table["fingerprint"].is_valid().to_numpy()
        #: Whether only statistics were kept.
        self.reduced = ~(self.has_value | self.has_fingerprint)
        self.fingerprints = table["fingerprint"].fill_null(0).to_numpy()
        #: Equal for records of one dtype and shape, in any run.
        self.layouts = np.column_stack([of_text(table, name, hash, np.int64) for name in ("dtype", "shape")])
        self.stats = {name: table[name].to_numpy() for name in STATISTICS}
        self._value_of = self.selection.reader()

    def forget_trimmed(self) -> bool:
        """Takes the values that have given way to `max_size` for statistics from now on. Says if there were any."""
        gone = self.has_value & ~self.selection.have_values(np.arange(len(self.selection)))
        self.has_value, self.reduced = self.has_value & ~gone, self.reduced | gone
        return bool(gone.any())

    def kept(self, row: int, *, whole: bool = False) -> Kept:
        """What the run has of a record. A large value is left unread, unless it is wanted `whole`."""
        places = self.selection.places
        dtype, shape = places.dtypes[places.dtype[row]], places.shapes[places.shape[row]]
        if self.has_fingerprint[row]:
            return Fingerprint(int(self.fingerprints[row]), numpy_dtype(dtype), shape)
        if not self.has_value[row]:
            return {name: column[row].item() for name, column in self.stats.items()}
        if not whole and self.selection.is_large(np.array(row)):
            return Pieces(functools.partial(self.selection.pieces, row), numpy_dtype(dtype), shape)
        value: Kept = self._value_of(row)
        return value


def on_what_remains(a: Side, b: Side, compare: Callable[[], T]) -> T:
    """Calls `compare`, and again if a value that it reads gives way. It should read little, and change nothing."""
    while True:
        try:
            return compare()
        except TrimmedError:
            if not a.forget_trimmed() | b.forget_trimmed():
                raise
