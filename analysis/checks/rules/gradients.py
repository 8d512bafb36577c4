"""Rules for the backward pass and the optimizer, and for the scale at which a model starts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from capture._analysis.checks import samples
from capture._analysis.checks.rule import Context, Finding, Series, Suspect, located, needs, rule
from capture._analysis.checks.rules import BLOCKED, SETUP, UNSTABLE
from capture._analysis.checks.rules.loss import has_diverged, has_improved, has_settled, learns_anyway
from capture._analysis.read.roles import Role
from capture._analysis.read.trend import Trend
from capture._core.record import Array

_KINDS = (Role.WEIGHT_GRADIENT, Role.GRADIENT)

_VANISHED_SHARE = 1e-4  # of the largest gradient's norm
_ARRIVED_SHARE = 1e-2
_SQUASHED_SHARE = 1 / 16  # what two sigmoids pass on at best
_VANISHED_RMS = 1e-5
_VANISHED_RMS_ALONE = 1e-10  # where there is no other gradient to compare with

_EXPLODED_GROWTH = 100.0
_EXPLODED_FLOOR = 100.0
_EXPLODED_NORM = 1e6

_RATIO_HIGH, _RATIO_LOW = 0.25, 1e-5
_RATIO_WINDOW = 10
_RATIO_SLOW = 1e-4  # too low too, if the model is known not to have learned


def peer_groups(context: Context) -> list[list[Series]]:
    """Gradients that can be compared: of one kind and one backward pass, since passes differ in their loss."""
    groups = defaultdict(list)
    for kind in _KINDS:
        for series in context.series(kind):
            groups[kind, series.backward].append(series)
    return list(groups.values())


def updated_kernels(context: Context) -> Iterator[tuple[Series, Series]]:
    for weight in context.series(Role.WEIGHT):
        update = context.find(f"{weight.name}/update", [weight.mode])
        if update is not None and update.role is Role.UPDATE and not weight.tap.is_bias:
            yield weight, update


@rule(
    taps=peer_groups,
    order=90,
    lacking=needs("gradients"),
    follows=(*BLOCKED, "vanishing-gradient"),
    doubt=learns_anyway,
)
def vanishing_gradient(context: Context) -> Iterator[Suspect]:
    """Judged against the other gradients, since all of them are small once a model has converged."""
    context.require_long(context.series(*_KINDS))
    if found := _through_sigmoids(context):
        yield found
        return
    for group in () if samples.has_learned(context) else peer_groups(context):
        peers = [series for series in group if context.is_long(series.trend)]
        if not peers:
            continue
        top = max(peers, key=_latest_norm)

        def holds(trend: Trend, top: Trend = top.trend, alone: bool = len(peers) == 1) -> Array:
            largest = np.interp(trend["at"], top["at"], _smoothed(top.l2))
            small = (trend["l2_max"] < _VANISHED_SHARE * largest) & (trend.rms < _VANISHED_RMS)
            vanished: Array = trend.clean & (trend.rms < _VANISHED_RMS_ALONE if alone else small)
            return vanished

        # From the input on. Weight gradients come in the model's order, and others in reverse.
        for series in peers if top.role is Role.WEIGHT_GRADIENT else peers[::-1]:
            # Some biases get no gradient by construction: before a normalisation, or of attention's keys.
            if series.tap.is_bias:
                continue
            if len(peers) > 1 and _latest_norm(series) > _ARRIVED_SHARE * _latest_norm(top):
                break  # it gets this far, so a small one further on is a side branch, such as a query
            stretch = context.lasting(series, holds)
            if stretch is None or not stretch["l2_max"][-1]:
                continue
            message = f"Its norm stays small, and ends at {stretch.l2[-1]:.2g}"
            message += f", while that of {top.name!r} is {top.trend.l2[-1]:.2g}." if len(peers) > 1 else "."
            advice = (
                "This layer hardly learns. Try ReLU or GELU in place of sigmoid and tanh, residual "
                "connections, normalisation, or a larger initialisation."
            )
            yield series.since(holds, message, advice)


def _through_sigmoids(context: Context) -> Suspect | None:
    """Each sigmoid passes on a quarter of the gradient at most. That is a fault long before it is 1e-4 of it."""
    layers = [one for one in (context.model.layers if context.model else ()) if one.shape is not None]
    hidden = [one for one in layers[:-1] if one.activation == "sigmoid" and (one.shape or (1,))[-1] != 1]
    kernels = [one for one in context.series(Role.WEIGHT_GRADIENT) if not one.tap.is_bias]
    if len(hidden) < 2 or len(kernels) < 3 or not samples.has_failed(context):
        return None
    # At the start, since later the gradient that is left at the top dies away too.
    first, top = (float(np.median(one.trend.l2[:_RATIO_WINDOW])) for one in (kernels[0], kernels[-1]))
    if not 0 < first < _SQUASHED_SHARE * top:
        return None
    message = (
        f"The gradient goes through {len(hidden)} sigmoids, and its norm falls from {top:.2g} at {kernels[-1].name!r} "
        f"to {first:.2g} at {kernels[0].name!r}."
    )
    finding = kernels[0].finding(
        kernels[0].trend["first_step"][0], message, "Use a ReLU in the hidden layers."
    )
    return Suspect(located(finding, hidden[0]), is_located=True)


@rule(
    taps=peer_groups, order=50, lacking=needs("gradients"), follows=UNSTABLE, urgent=True, doubt=learns_anyway
)
def exploding_gradient(context: Context) -> Iterator[Finding]:
    """One finding, for the earliest: an explosion reaches every layer within a few steps."""
    exploded: list[tuple[Series, int, float, float]] = []
    for peers in () if samples.has_learned(context) and not has_diverged(context) else peer_groups(context):
        start = max((_first_norm(peer.trend) for peer in peers), default=0.0)
        limit = min(max(_EXPLODED_GROWTH * start, _EXPLODED_FLOOR), _EXPLODED_NORM)
        for series in peers:
            if len(over := np.flatnonzero(series.trend["l2_max"] > limit)):
                exploded.append((series, int(over[0]), limit, start))
    if not exploded:
        return
    earliest = min(series.trend["until"][point] for series, point, _, _ in exploded)
    firsts = [entry for entry in exploded if entry[0].trend["at"][entry[1]] <= earliest]
    found = []
    for (series, _, limit, start), steps in zip(
        firsts, context.steps_of([one[:2] for one in firsts]), strict=True
    ):
        if len(steps := steps.part(steps["l2_max"] > limit)):
            found.append((steps["first_step"][0], steps["seq"][0], steps["l2_max"][0], start, series))
    if not found:
        return
    step, _, norm, start, series = min(found, key=lambda entry: entry[:2])
    message = f"Its norm is {norm:.2g} here and peaks at {np.nanmax(series.trend['l2_max']):.2g}."
    if start < _EXPLODED_NORM:
        message += f" The largest gradient began at {start:.2g}."
    if len(exploded) > 1:
        message += f" {len(exploded)} gradients explode in all."
    advice = (
        "Lower the learning rate or warm it up, set global_clipnorm, and check the scale of inputs and "
        "targets."
    )
    records = context.history.stats([series.name], series.mode, [int(step)])
    worst = records.iloc[int(np.argmin(np.abs(records["l2"] - norm)))]
    finding = series.finding(step, message, advice)
    yield replace(finding, replica=int(worst["replica"]), call=int(worst["call"]))


@rule(
    taps=updated_kernels,
    order=40,
    lacking=needs("weights with their updates"),
    names_cause=True,
    follows=(*SETUP, "update-ratio"),
    doubt=learns_anyway,
)
def update_ratio(context: Context) -> Iterator[Finding | Suspect]:
    diverged, unlearned = has_diverged(context), samples.has_failed(context)
    if not diverged:
        context.require_long((update for _, update in updated_kernels(context)), times=0.5)
    if samples.has_learned(context) and not diverged:
        return
    # Where the harm is plain, the first few steps have often done it, and then the weights are too large to show it.
    window = 1 if diverged else 3 if unlearned and has_settled(context) else _RATIO_WINDOW
    for weight, update, trend, size in _updates(context):
        if len(trend) < window:
            continue
        ratio = trend.l2 / np.maximum(size, _usual_norm(weight.tap.shape))  # a weight may be small by chance
        means = np.convolve(ratio, np.ones(window) / window, "valid")
        # An embedding starts so small that a usual rate of Adam's changes it by this much.
        if len(over := np.flatnonzero(means > _RATIO_HIGH)) and not weight.name.endswith("/embeddings"):
            first = over[0] + np.argmax(ratio[over[0] :] > _RATIO_HIGH)
            message = (
                f"Each step changes the weight by {means[over[0]]:.2g} of its norm; about 0.001 is usual."
            )
            advice = f"Steps this large erase what was learned. Lower the learning rate{_rate(context, update, 0.01)}."
            # Weights that must grow, as for large targets, take such steps at first.
            passed = means[-1] <= _RATIO_HIGH and not diverged and has_improved(context)
            doubt = "But the steps have shrunk since, and the model learns." if passed else None
            yield _of_optimizer(context, update.finding(trend["first_step"][first], message, advice), doubt)
    if not diverged and (finding := hardly_moves(context)):
        yield _of_optimizer(context, finding)


def _updates(context: Context) -> Iterator[tuple[Series, Series, Trend, Array]]:
    """Each kernel and its update, the points at which the two can be compared, and the kernel's norm at those."""
    for weight, update in updated_kernels(context):
        trend = update.trend.part(update.trend.clean)
        if not weight.trend["l2_max"][0]:
            trend = trend.part(slice(_RATIO_WINDOW, None))  # any update is large beside a weight of zeros
        size = np.interp(trend["at"], weight.trend["at"], weight.trend.l2)
        yield weight, update, trend.part(size > 0), size[size > 0]


def hardly_moves(context: Context) -> Finding | None:
    """A finding, if even the kernel that changes most takes far too small steps."""
    ratios = [(trend.l2 / size, update) for _, update, trend, size in _updates(context) if len(trend)]
    if not ratios:
        return None
    most, update = max(((float(ratio.max()), update) for ratio, update in ratios), key=lambda pair: pair[0])
    usual = max(float(np.median(ratio)) for ratio, _ in ratios)
    slow = samples.has_failed(context) and 0 < usual < _RATIO_SLOW and most < 3 * _RATIO_SLOW
    if not context.is_long(update.trend) or not (0 < most < _RATIO_LOW or slow):
        return None
    message = f"No step changes any weight by more than {most:.2g} of its norm; about 0.001 is usual."
    factor = 10 ** np.clip(round(math.log10(1e-3 / most)), 2, 4)  # which brings the steps near the usual
    advice = f"The model hardly moves. Raise the learning rate{_rate(context, update, factor)}, or clip less."
    return update.finding(update.trend["first_step"][0], message, advice)


def _usual_norm(shape: tuple[int, ...]) -> float:
    """That which Glorot's initializer gives a kernel of this shape."""
    inputs, outputs = shape[-2:] if len(shape) > 1 else (0, 0)
    return math.sqrt(2 * inputs * outputs / max(inputs + outputs, 1))


def _rate(context: Context, update: Series, factor: float) -> str:
    """That of this update's optimizer, if it is known, and what it is to be."""
    layer, name = context.layer_of(update.name), update.name.removeprefix(context.prefix)
    own = [one.rate for one in (layer.weights if layer else ()) if one.rate and name == f"{one.name}/update"]
    rates = [
        one for one in context.series(Role.LEARNING_RATE) if not own or one.name == context.prefix + own[0]
    ]
    series = rates[0] if len(rates) == 1 else None
    highest = float(series.trend["max"].max()) if series else 0
    return f" from {highest:.3g} to {highest * factor:.3g}" if highest else ""


def _of_optimizer(context: Context, finding: Finding, doubt: str | None = None) -> Suspect:
    """With the line that chose the optimizer, if there is only one."""
    optimizers = context.model.optimizers if context.model else ()
    line = optimizers[0].line if len(optimizers) == 1 else None
    return Suspect(located(finding, context.layer_of(finding.name), line), is_located=True, doubt=doubt)


def _latest_norm(series: Series) -> float:
    return float(np.median(series.trend.l2[-5:]))


def _smoothed(norms: Array) -> Array:
    """One batch that happens to fit has a small gradient everywhere. That must not end a stretch."""
    return np.convolve(np.pad(norms, 4, "edge"), np.ones(9) / 9, "valid")


def _first_norm(trend: Trend) -> float:
    norms = trend["l2_max"][trend.clean]
    return float(norms[0]) if len(norms) else 0.0


_KERNEL_RMS = (1e-4, 2.0)
_GROWTH, _LARGE = 100.0, 100.0
_SHRINKAGE, _SMALL = 1e-3, 1e-3

_ADVICE = "Use He initialisation before a ReLU and Glorot elsewhere, or add normalisation."


def at_start(context: Context) -> Iterator[Series]:
    """The kernels and outputs that were recorded at step 0, or as a script's further model began."""
    further = context.prefix and context.steps and context.history.run.attempts == 1
    for series in context.series(Role.WEIGHT, Role.ACTIVATION):
        bias = series.role is Role.WEIGHT and series.tap.is_bias
        first = context.steps[0] if further and context.steps else 0
        # Of a described model, only the layers that train have an initialization to blame.
        layer = context.model.layer_of(series.name) if context.model else None
        trains = layer is None or (
            any(one.trainable for one in layer.weights) and layer.activation != "softmax"
        )
        if (
            series.trend["at"][0] == first
            and series.trend.clean[0]
            and not bias
            and (trains or (series.role is Role.WEIGHT and layer is not None and layer.trainable))
        ):
            yield series


def _is_held_at_zero(context: Context, kernel: Series) -> bool:
    layer = context.layer_of(kernel.name)
    if (
        layer is None
        or context.model is None
        or kernel.trend["l2_max"].any()
        or not context.is_long(kernel.trend)
    ):
        return False
    after = [one for one in context.model.layers if layer.path in one.inputs and not one.weights]
    return any(one.activation == "relu" for one in (layer, *after))


@rule(
    taps=at_start,
    order=10,
    lacking=needs("weights or outputs from the start of training"),
    names_cause=True,
    follows=("input-scale", "poor-initialization"),
    doubt=learns_anyway,
)
def poor_initialization(context: Context) -> Iterator[Finding]:
    """Looks only at step 0: a run that starts later was restored, not initialised."""
    if samples.has_learned(context):
        return
    kernels = [series for series in at_start(context) if series.role is Role.WEIGHT]
    all_zero = all(series.trend["l2_max"][0] == 0 for series in kernels)
    # Some layers start at nearly zero on purpose, as the last of each residual block may.
    tiny = {series.name for series in kernels if series.trend.rms[0] < _KERNEL_RMS[0]}
    meant = tiny if len(tiny) < len(kernels) / 2 else set()
    for series in (one for one in kernels if one.name not in meant or _is_held_at_zero(context, one)):
        trend, rms = series.trend, series.trend.rms[0]
        # Zeros in some layers are common practice, and the last layer has no symmetry to break.
        if trend["min"][0] == trend["max"][0] and trend["count"][0] > trend["records"][0]:
            if (rms or all_zero) and series is not kernels[-1]:
                message = f"Every element starts at {trend['min'][0]:.3g}, so all its units learn the same."
                yield series.finding(series.trend["first_step"][0], message, "Use a random initializer.")
            elif _is_held_at_zero(context, series):
                message = "Every element starts at 0 and stays there, since its ReLU passes no gradient at 0."
                yield series.finding(series.trend["first_step"][0], message, "Use a random initializer.")
        elif rms and not _KERNEL_RMS[0] <= rms <= _KERNEL_RMS[1]:
            message = f"Its elements start at a size of {rms:.2g}; 0.01 to 1 is usual."
            yield series.finding(series.trend["first_step"][0], message, _ADVICE)

    outputs = [
        series for series in at_start(context) if series.role is Role.ACTIVATION and series.trend.rms[0] > 0
    ]
    for series in outputs[1:]:
        first, rms = outputs[0].trend.rms[0], series.trend.rms[0]
        if rms > max(_LARGE, _GROWTH * first) or (rms < min(_SMALL, _SHRINKAGE * first) and not meant):
            message = (
                f"Before any training, activations {'grow' if rms > first else 'shrink'} from a size of "
                f"{first:.2g} at {outputs[0].name!r} to {rms:.2g} here."
            )
            yield series.finding(series.trend["first_step"][0], message, _ADVICE)
            return
