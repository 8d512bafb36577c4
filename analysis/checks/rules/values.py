"""Rules for any tensor: values that are not finite, and their stored cause; values that are zero or never change."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from capture._analysis.checks.rule import (
    ANY_MODE,
    Context,
    Finding,
    Series,
    final_stretch,
    is_indicator,
    rule,
)
from capture._analysis.read.roles import GRADIENTS, Role
from capture._analysis.read.summaries import nonfinite_rows
from capture._analysis.read.trend import Trend
from capture._core.record import Array
from capture._core.statistics import elements, statistics

_ROWS_NAMED = 8


@rule(taps=lambda context: context.series(modes=ANY_MODE), order=60, urgent=True)
def non_finite(context: Context) -> Iterator[Finding]:
    """Only the first NaN or Inf is a finding: it spreads, and the rest follow from it."""
    history = context.history
    faulty = {
        history.sources[series][0]
        for (series, _), trend in history.trends.items()
        if not np.isnan(trend["faulty_step"]).all()
    }
    if not faulty or (record := history.first_nonfinite()) is None:
        return
    stats = record.stats or statistics(elements(record.value)[None])[0]
    message = (
        f"The run's first non-finite value: {stats['nans']:.0f} NaN and {stats['infs']:.0f} Inf "
        f"among {stats['count']:.0f} elements, on replica {record.replica}."
    )
    if rows := nonfinite_rows(record.value):
        more = f" and {len(rows) - _ROWS_NAMED} more" * (len(rows) > _ROWS_NAMED)
        message += f" It is in row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_ROWS_NAMED]))}{more}."
    if len(faulty) > 1:
        message += f" {len(faulty)} taps hold such values in all."
    role = next(
        (tap.role for series, tap in history.taps.items() if history.sources[series][0] == record.name), None
    )
    if role in GRADIENTS:
        advice = (
            "It began in the backward pass. Look for sqrt, log, pow, norm or a division at 0, also in "
            "the unused branch of a tf.where, and add an epsilon."
        )
    elif role is Role.INPUT:
        advice = "It came in from before this tap. Check the data and its preprocessing."
    else:
        advice = (
            "Look just before this tap for log, exp, a division or an overflow. If values grew first, "
            "lower the learning rate. If it is meant, as in a mask, name the tap in the session's "
            "allow_nonfinite."
        )
    where = (record.mode, record.backward, record.replica, record.call, rows)
    yield Finding("", record.name, record.step, message, advice, *where)


def meant_to_be_nonzero(context: Context) -> Iterator[Series]:
    """A weight that stays zero, and its update, are `unchanging`."""
    return context.series(*set(Role) - {Role.WEIGHT, Role.UPDATE, Role.BOOKKEEPING})


def meant_to_change(context: Context) -> Iterator[Series]:
    learns = any(context.series(*GRADIENTS, Role.UPDATE))
    for series in context.series(Role.WEIGHT, Role.INPUT, Role.ACTIVATION, Role.UNKNOWN):
        if series.role is not Role.WEIGHT or series.mode != "other" or learns:
            yield series


@rule(taps=meant_to_be_nonzero, order=100)
def all_zero(context: Context) -> Iterator[Finding]:
    for series in meant_to_be_nonzero(context):
        if not context.lasting(series, _is_zero):
            continue
        advice = (
            "Nothing flows back to here. Look for dead units, a layer of zeros, rounding, clipping or a "
            "mask of zeros between this tap and the loss."
            if series.role in GRADIENTS
            else "Look upstream for a product with zero, an empty mask, a cast to integers or an underflow."
        )
        message = f"Every element is zero from here to step {series.trend['last_step'][-1]:.0f}."
        yield series.finding(context.onset(series, _is_zero), message, advice)


@rule(taps=meant_to_change, order=110)
def unchanging(context: Context) -> Iterator[Finding]:
    for series in meant_to_change(context):
        weight = series.role is Role.WEIGHT
        last = series.trend.part(slice(-1, None))

        def holds(trend: Trend, last: Trend = last) -> Array:
            same: Array = trend.clean & (trend["min"] == last["min"]) & (trend["max"] == last["max"])
            for measure in ("l2", "mean"):
                same &= (trend[f"{measure}_min"] == last[f"{measure}_max"]) & (
                    trend[f"{measure}_max"] == last[f"{measure}_max"]
                )
            return same

        stretch = context.lasting(series, holds)
        if stretch is None or not (weight or _is_constant(context, series, stretch)):
            continue
        advice = (
            "If it is not frozen on purpose, check that it is trainable, that the optimizer gets this "
            "variable, that no stop_gradient cuts it off, and that the learning rate is not 0."
            if weight
            else "If it should vary, look for a batch that repeats, or a Python value that was fixed when "
            "the function was traced."
        )
        message = f"It stays the same from here to step {stretch['last_step'][-1]:.0f}."
        yield series.finding(context.onset(series, holds), message, advice)


def _is_zero(trend: Trend) -> Array:
    zero: Array = trend["zeros_min"] == 1
    return zero


def _is_constant(context: Context, series: Series, stretch: Trend) -> bool:
    """Equal statistics don't prove equal values: one-hot codes and shuffled rows have them too."""
    if len(final_stretch(stretch, _is_zero)):
        return False
    kept = stretch["kept_step"][~np.isnan(stretch["kept_step"])]
    if _is_positions(context, series, stretch, kept):
        return False
    if len(kept) < 2:
        return stretch["min"][0] == stretch["max"][0] or not is_indicator(stretch)
    # In a live run, the first steps' values may have given way to `max_size` since.
    read = (context.history.arrays(series.name, series.mode, int(step)) for step in {*kept[:2], *kept[-2:]})
    found = [values[0] for values in read if values]
    return len(found) > 1 and all(np.array_equal(found[0], other) for other in found[1:])


def _is_positions(context: Context, series: Series, stretch: Trend, kept: Array) -> bool:
    """Whether a layer's input counts up along one axis, as that of a position embedding does at every step."""
    if series.tap.stored_role != "input" or "int" not in series.tap.dtype:
        return False
    low, high = stretch["min"][-1], stretch["max"][-1]
    length = int(high - low) + 1
    moments = [stretch["mean"][-1], stretch["std"][-1]]
    if length < 2 or not np.allclose(moments, [(low + high) / 2, np.sqrt((length**2 - 1) / 12)], rtol=1e-4):
        return False
    values = context.history.arrays(series.name, series.mode, int(kept[-1])) if len(kept) else []
    if not values:
        return length in series.tap.shape
    return any(
        extent == length and (np.diff(values[0], axis=axis) == 1).all()
        for axis, extent in enumerate(values[0].shape)
    )


@rule(taps=lambda _: [True], order=0)  # it needs no taps
def cause(context: Context) -> Iterator[Finding]:
    found = context.history.run.cause
    if found is not None:
        first, *details = found.message.partition(": ")[2].split("\n  ")
        advice = "Call capture.replay to run the step eagerly, with a breakpoint there."
        yield Finding(
            "",
            found.layer or found.op,
            found.step,
            " ".join([first, *(f"{one}." for one in details)]),
            advice,
        )
