"""Which records a later attempt has replaced, because it ran their steps again."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from analysis._columns import mode_numbers, numbers, of_text
from capture._core.record import MODES, Array

COLUMNS = ("name", "mode", "step", "attempt", "train_step")

_TRAIN, _OTHER = MODES.index("train"), MODES.index("other")


class RecordedSteps:
    """The steps that one attempt recorded."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        train, rest = [np.empty(0, np.int64)], []
        for table in tables:
            training = mode_numbers(table) == _TRAIN
            train.append(pd.unique(numbers(table, "step")[training]))
            if not training.all():
                rest.append(_keys(table.filter(~training)).unique())
        self._train = np.sort(pd.unique(np.concatenate(train)))
        self._rest = rest[0].append(rest[1:]).unique() if rest else None

    def replace(self, table: pa.Table) -> Array:
        """Which of an earlier attempt's records these steps replace."""
        training = mode_numbers(table) == _TRAIN
        found = np.zeros(len(table), bool)
        if len(self._train):
            step, after = numbers(table, "step"), numbers(table, "train_step")
            again = self._train.take(np.searchsorted(self._train, step), mode="clip") == step
            # What was validated after a training step goes with it: those weights were thrown away.
            found = np.where(training, again, (self._train[0] <= after) & (after <= self._train[-1]))
        if self._rest is not None and not training.all():
            found[~training] |= self._rest.get_indexer(_keys(table.filter(~training))) >= 0
        return found


def _keys(table: pa.Table) -> pd.MultiIndex:
    """Outside training, steps may be counted from 0 again, so it takes `train_step` too to name one."""
    mode = mode_numbers(table)
    counter = np.where(mode == _OTHER, of_text(table, "name", str, object), "")
    return pd.MultiIndex.from_arrays([mode, counter, numbers(table, "train_step"), numbers(table, "step")])
