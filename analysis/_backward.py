"""Keeps apart the gradients that several backward passes gave one forward record."""

from __future__ import annotations

import pandas as pd

#: Checks and the report keep this many passes apart. The last of them also takes all further ones.
PASSES = 4


def label(name: str, backward: int) -> str:
    """What a chart calls one pass of a tap. The first has the tap's own name."""
    return f"{name} (backward {backward})" if backward else name


def pairing_keys(keys: pd.DataFrame, column: str | None, holder: str, example: str) -> pd.MultiIndex:
    """Unique keys that leave out `column`, the number of the pass. Raises if two rows differ only in that."""
    if column and keys[column].any() and keys.drop_duplicates().drop(columns=column).duplicated().any():
        passes = sorted(keys[column].unique().tolist())
        raise ValueError(
            f"{holder} holds several backward passes of one forward record, numbered {passes[0]} to "
            f"{passes[-1]}. Choose one with the filter `backward`, as in `{example}`."
        )
    keys = keys.drop(columns=column or [])
    # The rows of one record share its keys, so they are numbered too.
    return pd.MultiIndex.from_frame(keys.assign(_=keys.groupby(list(keys), sort=False).cumcount()))
