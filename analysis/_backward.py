"""Keeps apart the gradients that several backward passes gave one forward record."""

from __future__ import annotations

import pandas as pd

#: Checks and the report keep this many passes apart. The last of them also takes all further ones.
PASSES = 4


def label(name: str, backward: int) -> str:
    """What a chart calls one pass of a tap. The first has the tap's own name."""
    return f"{name} (backward {backward})" if backward else name


def require_one_pass(keys: pd.DataFrame, column: str, holder: str, example: str) -> None:
    """Raises if two rows differ only in `column`, the number of their pass."""
    if keys[column].any() and keys.drop_duplicates().drop(columns=column).duplicated().any():
        passes = sorted(keys[column].unique().tolist())
        raise ValueError(
            f"{holder} holds several backward passes of one forward record, numbered {passes[0]} to "
            f"{passes[-1]}. Choose one with the filter `backward`, as in `{example}`."
        )
