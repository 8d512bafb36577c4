from typing import Any

from numpy.typing import NDArray

def fill(
    arrays: list[NDArray[Any]],
    kinds: str,
    each: int,
    stats: NDArray[Any],
    histograms: NDArray[Any],
    lowest: int,
    side: int,
    /,
) -> None:
    """Fills in a row of `stats` for each record, and adds its elements to a row of `histograms`.

    Args:
        arrays: contiguous and aligned.
        kinds: a letter for each array: `d` for float64, `f` for float32, `e` for float16 and `E` for bfloat16.
        each: the records in each array.
        stats: of `STATS`.
        histograms: int64, with `2 * side + 1` columns. It is empty if `side` is 0.
        lowest: the exponent at which the bins begin.
        side: the bins of each sign.
    """
