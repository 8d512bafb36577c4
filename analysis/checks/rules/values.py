"""Rules for any tensor: values that are not finite, and their stored cause; values that are zero or never change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from capture._analysis.checks.replayed import explained, kept_fault
from capture._analysis.checks.rule import (
    ANY_MODE,
    Context,
    Finding,
    Series,
    Suspect,
    final_stretch,
    is_indicator,
    is_zero,
    needs,
    rule,
)
from capture._analysis.checks.rules import BLOCKED
from capture._analysis.checks.rules.loss import has_converged
from capture._analysis.read.roles import GRADIENTS, Role
from capture._analysis.read.summaries import nonfinite_rows
from capture._analysis.read.trend import Trend
from capture._core.record import Array
from capture._core.statistics import elements, statistics

_ROWS_NAMED = 8


#: A NaN follows from another fault only where values grew first.
_GROWTH = ("exploding-gradient",)


@rule(
    taps=lambda context: [*context.series(modes=ANY_MODE), *[True] * (context.once(kept_fault) is not None)],
    order=60,
    lacking=needs("values or statistics"),
    follows=(*_GROWTH, "cause"),
    urgent=True,
)
def non_finite(context: Context) -> Iterator[Finding]:
    """Only the first NaN or Inf is a finding: it spreads, and the rest follow from it."""
    history, kept = context.history, context.once(kept_fault)
    faulty = {
        history.sources[series][0]
        for (series, _), trend in history.trends.items()
        if series in context.taps and not np.isnan(trend["faulty_step"]).all()
    }
    record = history.first_nonfinite(faulty) if faulty else None
    if kept is not None and (record is None or (record.mode == kept[0] and kept[1] < record.step)):
        message = "This step left a NaN or Inf in its result or in a variable, and was kept."
        advice = "To find the op, line and examples at fault, call capture.explain on the run and the model."
        yield Finding("", "replay", kept[1], message, advice, mode=kept[0])
        return
    if record is None:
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
    return context.series(
        *set(Role) - {Role.WEIGHT, Role.UPDATE, Role.BOOKKEEPING, Role.LEARNING_RATE, Role.SAMPLE}
    )


def meant_to_change(context: Context) -> Iterator[Series]:
    learns = any(context.series(*GRADIENTS, Role.UPDATE))
    for series in context.series(Role.WEIGHT, Role.INPUT, Role.ACTIVATION, Role.UNKNOWN):
        if (series.role is not Role.WEIGHT or series.mode != "other" or learns) and _may_vary(
            context, series
        ):
            yield series


def _may_vary(context: Context, series: Series) -> bool:
    """Not what is frozen, nor what a layer with nothing to train makes of a batch that may be the only one."""
    if context.model is None or series.role is Role.UNKNOWN:
        return True
    layer = context.model.layer_of(series.name)
    if series.role is Role.INPUT:
        return context.once(_has_several_batches)
    # An optimizer that was never given a weight is the matter of `no-gradient`.
    seen = any(weight.has_gradient is not None for one in context.model.layers for weight in one.weights)
    trained = [
        context.prefix + weight.name
        for weight in (layer.weights if layer else ())
        if weight.trainable and (weight.has_gradient or not seen)
    ]
    return series.name in trained or layer is None if series.role is Role.WEIGHT else bool(trained)


def _has_several_batches(context: Context) -> bool:
    """Whether an epoch has several steps. In full-batch training the one batch repeats by right."""
    series = next(context.series(Role.INPUT))
    steps = [int(step) for step in series.trend["first_step"][:4]]
    records = context.history.stats([series.name], series.mode, steps).drop_duplicates("step")
    return bool(records["epoch"].dropna().duplicated().any())


@rule(
    taps=meant_to_be_nonzero, order=100, lacking=needs("outputs or gradients"), follows=(*BLOCKED, "all-zero")
)
def all_zero(context: Context) -> Iterator[Suspect]:
    context.require_long(meant_to_be_nonzero(context))
    every = list(meant_to_be_nonzero(context))
    zero = {series.name for series in every if context.lasting(series, is_zero)}
    alive = _layers_of(context, (one for one in every if one.name not in zero), Role.WEIGHT_GRADIENT)
    for series in every if zero and not has_converged(context) else ():
        layer = context.model.layer_of(series.name) if context.model else None
        # A layer with neither weights nor an activation may make a mask or a first state.
        plain = layer and series.role is Role.ACTIVATION and not (layer.weights or layer.activation)
        if (
            series.name not in zero
            or plain
            or (series.role is Role.WEIGHT_GRADIENT and layer and layer.path in alive)
        ):
            continue
        advice = (
            "Nothing flows back to here. Look for dead units, a layer of zeros, rounding, clipping or a "
            "mask of zeros between this tap and the loss."
            if series.role in GRADIENTS
            else "Look upstream for a product with zero, an empty mask, a cast to integers or an underflow."
        )
        message = f"Every element is zero from here to step {series.trend['last_step'][-1]:.0f}."
        yield series.since(is_zero, message, advice)


@rule(
    taps=meant_to_change,
    order=110,
    lacking=needs("weights, inputs or outputs"),
    follows=(*BLOCKED, "vanishing-gradient", "all-zero", "unchanging"),
)
def unchanging(context: Context) -> Iterator[Suspect]:
    context.require_long(meant_to_change(context))
    still = []
    for series in () if context.once(has_converged) else meant_to_change(context):
        last = series.trend.part(slice(-1, None))

        def holds(trend: Trend, last: Trend = last) -> Array:
            same: Array = trend.clean & (trend["min"] == last["min"]) & (trend["max"] == last["max"])
            for measure in ("l2", "mean"):
                same &= (trend[f"{measure}_min"] == last[f"{measure}_max"]) & (
                    trend[f"{measure}_max"] == last[f"{measure}_max"]
                )
            return same

        if (stretch := context.lasting(series, holds)) is not None:
            still.append((series, holds, stretch))
    others = [(series, _ends(stretch)) for series, _, stretch in still if series.role is not Role.WEIGHT]
    values = defaultdict(list)
    for name, value in context.values(others):
        values[name].append(value)
    names = {series.name for series, _, _ in still}
    moving = _layers_of(
        context, (one for one in meant_to_change(context) if one.name not in names), Role.WEIGHT
    )
    for series, holds, stretch in still:
        weight = series.role is Role.WEIGHT
        if weight and _layers_of(context, [series], Role.WEIGHT) & moving:
            continue
        if not (weight or _is_constant(series, stretch, values[series.name])):
            continue
        advice = (
            "If it is not frozen on purpose, check that it is trainable, that the optimizer gets this "
            "variable, that no stop_gradient cuts it off, and that the learning rate is not 0."
            if weight
            else "If it should vary, look for a batch that repeats, or a Python value that was fixed when "
            "the function was traced."
        )
        message = f"It stays the same from here to step {stretch['last_step'][-1]:.0f}."
        yield series.since(holds, message, advice)


def _layers_of(context: Context, every: Iterable[Series], role: Role) -> set[str]:
    """A layer trains if any of its weights does. A recurrent kernel, for one, can't on sequences of one step."""
    layers = (context.model.layer_of(one.name) for one in every if context.model and one.role is role)
    return {layer.path for layer in layers if layer}


def _ends(stretch: Trend) -> Array:
    """The first two and the last two steps that have values."""
    kept = stretch["kept_step"][~np.isnan(stretch["kept_step"])]
    return np.unique([*kept[:2], *kept[-2:]])


def _is_constant(series: Series, stretch: Trend, values: list[Array]) -> bool:
    """Equal statistics don't prove equal values: one-hot codes and shuffled rows have them too."""
    if len(final_stretch(stretch, is_zero)) or _is_positions(series, stretch, values):
        return False
    if len(_ends(stretch)) < 2:
        return stretch["min"][0] == stretch["max"][0] or not is_indicator(stretch)
    # In a live run, the first steps' values may have given way to `max_size` since.
    return len(values) > 1 and all(np.array_equal(values[0], other) for other in values[1:])


def _is_positions(series: Series, stretch: Trend, values: list[Array]) -> bool:
    """Whether a layer's input counts up along one axis, as that of a position embedding does at every step."""
    if series.tap.stored_role != "input" or "int" not in series.tap.dtype:
        return False
    low, high = stretch["min"][-1], stretch["max"][-1]
    length = int(high - low) + 1
    moments = [stretch["mean"][-1], stretch["std"][-1]]
    if length < 2 or not np.allclose(moments, [(low + high) / 2, np.sqrt((length**2 - 1) / 12)], rtol=1e-4):
        return False
    if not values:
        return length in series.tap.shape
    return any(
        extent == length and (np.diff(values[0], axis=axis) == 1).all()
        for axis, extent in enumerate(values[0].shape)
    )


@rule(
    taps=lambda _: [True],
    order=55,
    applies=lambda context: bool(explained(context, spike=False)),
    names_cause=True,
    follows=_GROWTH,
)
def cause(context: Context) -> Iterator[Suspect]:
    yield from explained(context, spike=False)
