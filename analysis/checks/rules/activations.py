"""Rules for activations: units that are stuck at zero or at their bounds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from capture._analysis.checks import samples
from capture._analysis.checks.rule import (
    ANY_MODE,
    Condition,
    Context,
    Series,
    Suspect,
    final_stretch,
    is_indicator,
    is_normalised,
    needs,
    rule,
)
from capture._analysis.checks.rules import UNSTABLE
from capture._analysis.checks.rules.loss import learns_anyway
from capture._analysis.read.roles import Role
from capture._analysis.read.trend import Trend
from capture._core.description import LayerDescription
from capture._core.record import Array

_DEAD_UNITS = 0.75  # share of units that are zero for every example
_DEAD_ELEMENTS = 0.99  # share of zeros, where the units can't be told apart
_FEWEST_ROWS = 64  # a live unit may well be zero for fewer examples than this
#: The latest steps whose values are read, in rounds. Most taps are settled by the first.
_ROUNDS = (slice(0, 1), slice(1, 4), slice(4, 16))

_SATURATED = 0.9  # mean square, with the bounds moved to -1 and 1: tanh's slope is then 0.1 on average
_STRAINED = 0.5  # the same, where large targets drive it there
_FEWEST_RECORDS = 5
_SQUASHING = ("sigmoid", "hard_sigmoid", "tanh", "hard_tanh", "softsign", "softmax")


def activations(context: Context) -> list[Series]:
    """The taps that are activations, or may be."""
    return list(context.series(Role.ACTIVATION, Role.UNKNOWN, modes=ANY_MODE))


_LACKING = needs("outputs of layers")


@rule(taps=activations, order=70, lacking=_LACKING, follows=(*UNSTABLE, "dead-units"), doubt=learns_anyway)
def dead_units(context: Context) -> Iterator[Suspect]:
    sparse = []
    for series in _hidden(context):
        stretch = final_stretch(series.trend, _mostly_zero(_dead_share(context, series)))
        if stretch["records"].sum() < _FEWEST_RECORDS or is_normalised(stretch):
            continue
        if series.role is not Role.UNKNOWN or not is_indicator(series.trend):
            sparse.append((series, stretch))
    for (series, stretch), seen in zip(sparse, _alive(context, sparse), strict=True):
        # Wide layers do well with few live units, so without their values only a model that fails is blamed.
        alive = (
            _without_gradient(context, series, stretch)
            if seen is None and samples.has_failed(context)
            else seen
        )
        if alive is not None:
            if np.mean(~alive) < (share := _dead_share(context, series)):
                continue
            holds = _mostly_zero(share)
            message = (
                f"{np.sum(~alive)} of {len(alive)} units are zero for every example of the latest steps."
            )
        else:
            holds = _is_nearly_all_zero
            zeros = final_stretch(series.trend, holds)
            if zeros["records"].sum() < _FEWEST_RECORDS or (zeros["max"].max() and is_indicator(zeros)):
                continue
            message = f"{zeros.total().zero_share[0]:.1%} of its elements are zero from here on."
        advice = (
            "A unit that is always zero gets no gradient. Lower the learning rate, look for large "
            "negative biases, normalise the inputs, or use a leaky ReLU or GELU."
        )
        yield series.since(holds, message, advice)


@rule(
    taps=activations, order=80, lacking=_LACKING, follows=(*UNSTABLE, "saturated-units"), doubt=learns_anyway
)
def saturated_units(context: Context) -> Iterator[Suspect]:
    for one in samples.compared(context):
        if (short := samples.shortfall(context, one)) and (strained := is_strained(context, one)):
            message = (
                f"{short} That drives this layer to its bounds, which limit what the last layer can give."
            )
            advice = "Use a ReLU in the hidden layers, or scale the targets to a variance of 1."
            yield Suspect(strained.finding(strained.trend["first_step"][0], message, advice))
    candidates = activations(context)
    last = [*candidates[-1:], *[series for series in candidates if not series.tap.is_loss][-1:]]
    for series in _hidden(context):
        if (layer := context.layer_of(series.name)) and context.model and not _may_squash(layer):
            continue
        # A sigmoid at the model's end is meant to reach its bounds as the model grows sure.
        for low in (-1, 0) if all(series.name != one.name for one in last) else (-1,):

            def holds(trend: Trend, low: int = low) -> Array:
                within: Array = (trend["min"] >= low) & (trend["max"] <= 1)
                return within & (_closeness(trend, low) > _SATURATED)

            stretch = final_stretch(series.trend, holds)
            if stretch["records"].sum() < _FEWEST_RECORDS or not _is_squashed(context, series, stretch, low):
                continue
            slope = 1 - _closeness(stretch.total(), low)[0]
            message = (
                f"Its values sit at {low} and 1, where the slope of a {'tanh' if low else 'sigmoid'} is "
                f"on average {max(slope, 0):.1%} of its greatest."
            )
            advice = (
                "Little gradient passes a saturated unit. Normalise the layer's inputs, shrink its "
                "initialisation, or lower the learning rate."
            )
            yield series.since(holds, message, advice)
            break


def is_strained(context: Context, one: samples.Compared) -> Series | None:
    """The outputs of a tanh or sigmoid before the last layer, if they end well on their way to the bounds."""
    layer = samples.squashing_source(context, one)
    if layer is None or (series := context.find(f"{context.prefix}{layer.path}/output")) is None:
        return None
    latest = series.trend.part(slice(-_FEWEST_RECORDS, None)).total()
    return series if _closeness(latest, -1 if layer.activation == "tanh" else 0)[0] > _STRAINED else None


def _without_gradient(context: Context, series: Series, stretch: Trend) -> Array | None:
    """Like `_alive`, from statistics. The bias of a unit that is zero for a whole batch has a gradient of zero."""
    layer = context.model.layer_of(series.name) if context.model else None
    if layer is None or layer.activation != "relu" or not (units := (layer.shape or (None,))[-1]):
        return None
    if layer.base == "Activation" or layer.base == "ReLU":
        layer = context.model.by_path.get(layer.inputs[0] or "") if context.model and layer.inputs else None
    names = [one.name for one in layer.weights if one.shape == (units,) and one.has_gradient] if layer else []
    gradient = context.find(f"{context.prefix}{names[-1]}/grad", [series.mode]) if names else None
    latest = stretch.part(slice(-_FEWEST_RECORDS, None))
    if gradient is None or latest["count"].sum() / latest["records"].sum() / units < _FEWEST_ROWS / 4:
        return None
    alive: Array = np.arange(units) >= round(units * gradient.trend["zeros_min"][-_FEWEST_RECORDS:].min())
    return alive


def _hidden(context: Context) -> list[Series]:
    """Of a described model, those that training could improve.

    Not the outputs of a model, which may be meant to lie at a bound, nor those that no trained weights come before.
    """
    if (model := context.model) is None:
        return activations(context)
    if samples.has_learned(context):
        return []
    called = [layer for layer in model.layers if layer.shape is not None]
    nested = [layer.path for layer in called if layer.base in ("Model", "Sequential", "Functional")]
    start = next((n for n, layer in enumerate(called) if any(one.trainable for one in layer.weights)), 0)
    left_out = {layer.path for layer in called[:start]}
    for parent in ("", *(f"{path}/" for path in nested)):
        own = [layer for layer in called if layer.path.startswith(parent)]
        last = max(
            (n for n, layer in enumerate(own) if any(one.shape[1:] for one in layer.weights)), default=0
        )
        # A last ReLU that is dead is a fault wherever it is.
        ends = own[last:] if any(layer.activation in _SQUASHING for layer in own[last:]) else []
        left_out |= {layer.path for layer in ends} | ({parent[:-1]} if ends else set())
    layers = ((series, model.layer_of(series.name)) for series in activations(context))
    return [series for series, layer in layers if layer is None or layer.path not in left_out]


def _may_squash(layer: LayerDescription) -> bool:
    return layer.activation in _SQUASHING if layer.activation else layer.base in ("Layer", "Lambda", "object")


def _dead_share(context: Context, series: Series) -> float:
    """That of the units which is too many. In a narrow layer of a model that fails, it is all but one."""
    layer = context.layer_of(series.name)
    units = (layer.shape or (None,))[-1] if layer and layer.activation == "relu" else None
    return (
        min(_DEAD_UNITS, (units - 1) / units)
        if units and units > 1 and samples.has_failed(context)
        else _DEAD_UNITS
    )


def _mostly_zero(share: float) -> Condition:
    return lambda trend: (trend["zeros_min"] >= share) & (trend["min"] == 0)


def _is_nearly_all_zero(trend: Trend) -> Array:
    nearly: Array = (trend["zeros_min"] >= _DEAD_ELEMENTS) & (trend["min"] == 0)
    return nearly


def _alive(context: Context, sparse: Sequence[tuple[Series, Trend]]) -> list[Array | None]:
    """For each tap and each of its units (the last axis), whether it has fired lately.

    `None` where too few values were kept.
    """
    alive: dict[str, Array] = {}
    rows: dict[str, int] = defaultdict(int)

    def is_settled(name: str) -> bool:
        return name in alive and bool(np.mean(~alive[name]) < _DEAD_UNITS or rows[name] >= 16 * _FEWEST_ROWS)

    for latest in _ROUNDS:
        wanted = [
            (series, stretch["kept_step"][~np.isnan(stretch["kept_step"])][::-1][latest])
            for series, stretch in sparse
            if not is_settled(series.name)
        ]
        for name, value in context.values(wanted):
            if value.ndim > 1 and value.size and (name not in alive or len(alive[name]) == value.shape[-1]):
                fired = np.any(value.reshape(-1, value.shape[-1]) != 0, axis=0)
                alive[name] = alive.get(name, fired) | fired
                rows[name] += value.size // value.shape[-1]
    return [
        alive[one.name] if is_settled(one.name) or rows[one.name] >= _FEWEST_ROWS else None
        for one, _ in sparse
    ]


def _closeness(trend: Trend, low: int) -> Array:
    """The mean square of the values, once `low` is moved to -1."""
    half = (1 - low) / 2
    with np.errstate(all="ignore"):
        square: Array = (((trend["mean"] - low) / half - 1) ** 2) + (trend["std"] / half) ** 2
    return square


def _is_squashed(context: Context, series: Series, stretch: Trend, low: int) -> bool:
    """Whether a tanh or sigmoid made these values. Masks, images and softmax lie at the bounds too."""
    total = stretch.total()
    if total["max"][0] < 0.95 or total["min"][0] > low + 0.05 or is_normalised(stretch):
        return False
    layer = series.name.rpartition("/")[0]
    if low == 0 and total.zero_share[0] > 0.25:
        taps = context.taps
        if series.tap.stored_role is None:
            return any(f"{layer}/{part}" in taps for part in ("kernel", "preactivation"))
        parts = [tap for name, tap in taps.items() if layer and name.rpartition("/")[0] == layer]
        return any(tap.role in (Role.WEIGHT, Role.PREACTIVATION) and not tap.is_bias for tap in parts)
    return series.role is Role.ACTIVATION or not is_indicator(series.trend)
