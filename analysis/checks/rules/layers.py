"""Rules for layers that are wired or called wrongly: with no gradient, in the wrong mode, or without their mask."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from capture._analysis.checks.rule import Context, Finding, Series, Suspect, is_zero, located, needs, rule
from capture._analysis.checks.rules import UNSTABLE
from capture._analysis.checks.rules.loss import has_converged, validation_gap
from capture._core.description import LayerDescription

_DROPOUTS = ("Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D")
_FEWEST_RECORDS = 3
_LAG_SHIFT, _LAG_RATIO = 1.0, 3.0

_PADDING = 0.05  # of the positions
#: They combine positions, and leave out those that a mask tells them to.
_OVER_TIME = (
    *("RNN", "SimpleRNN", "GRU", "LSTM", "Bidirectional", "GlobalAveragePooling1D"),
    *("Attention", "AdditiveAttention", "MultiHeadAttention", "GroupedQueryAttention"),
)


def called(context: Context) -> list[LayerDescription]:
    return [layer for layer in (context.model.layers if context.model else ()) if layer.shape is not None]


def _tap(context: Context, name: str, mode: str = "train") -> Series | None:
    return context.find(context.prefix + name, [mode])


def _at(context: Context, layer: LayerDescription, tap: str, message: str, advice: str) -> Suspect:
    finding = Finding("", context.prefix + tap, context.steps[0] if context.steps else None, message, advice)
    return Suspect(located(finding, layer), is_located=True)


def _trained(context: Context) -> list[LayerDescription]:
    """The layers that should train, once an optimizer has been seen. A cell is called by its recurrent layer."""
    layers = context.model.layers if context.model else ()
    paths = {layer.path for layer in called(context)}
    own = [one for one in layers if any(weight.trainable for weight in one.weights)]
    seen = any(weight.has_gradient is not None for layer in own for weight in layer.weights)
    return [one for one in own if seen and (one.path in paths or one.base.endswith("Cell"))]


@rule(
    taps=_trained,
    order=85,
    lacking=needs("gradients from a Keras optimizer"),
    names_cause=True,
    follows=(*UNSTABLE, "cause", "non-finite", "dead-units", "saturated-units"),
    whole_run=True,
)
def no_gradient(context: Context) -> Iterator[Suspect]:
    """One finding, for the last layer that gets none: those before it get theirs through it."""
    trained = _trained(context)
    given = {one.path for one in trained if any(weight.has_gradient is not None for weight in one.weights)}
    if cut := [layer for layer in trained if layer.path in given and _gets_none(context, layer)]:
        last = cut[-1]
        stop = _stop_after(context, last, [layer for layer in trained if layer not in cut])
        before = f", nor {'does the one' if len(cut) == 2 else f'do {len(cut) - 1}'} before it" * (
            len(cut) > 1
        )
        message = f"It gets no gradient{before}."
        if stop is not last:
            message = f"The gradient stops here: {last.path!r} gets none{before}."
        advice = (
            "Between here and the loss, look for stop_gradient, round, sign, argmax, a cast to integers or a detour "
            "through NumPy. If it is not meant to train, set trainable=False."
        )
        yield _at(context, stop, f"{last.weights[0].name}/grad", message, advice)
    # A teacher or a target network is left out whole. A layer that is left out beside its neighbours was forgotten.
    parents = {path.rpartition("/")[0] for path in given}
    for layer in trained:
        if layer.path not in given and layer.path.rpartition("/")[0] in parents:
            message = "It is trainable, but no optimizer is given its weights."
            advice = "Give the optimizer model.trainable_weights, or set trainable=False if it is not meant to train."
            yield _at(context, layer, layer.weights[0].name, message, advice)
            break
    yield from _stale(context)


def _stale(context: Context) -> Iterator[Suspect]:
    """A step that is traced again says so before it runs, so a few more steps show that it was not."""
    model, steps = context.model, context.steps
    stale = [layer for layer in called(context) if any(weight.is_stale for weight in layer.weights)]
    if model and steps and stale and steps[1] >= model.fits[-1] + context.patience:
        others = f", as were {len(stale) - 1} before it" * (len(stale) > 1)
        message = f"It was made trainable between two calls of fit{others}, but the step still leaves it out."
        advice = "Call compile again after you change `trainable`."
        suspect = _at(context, stale[-1], stale[-1].weights[0].name, message, advice)
        yield replace(suspect, finding=replace(suspect.finding, step=model.fits[-1]))


def _gets_none(context: Context, layer: LayerDescription) -> bool:
    """From the first step on. One that has stopped getting any has converged, or has dead units."""
    for weight in layer.weights:
        if weight.trainable and weight.has_gradient:
            series = context.find(f"{context.prefix}{weight.name}/grad")
            if series is None or not context.is_long(series.trend) or not is_zero(series.trend).all():
                return False
    return not has_converged(context) or not any(weight.has_gradient for weight in layer.weights)


def _stop_after(
    context: Context, last: LayerDescription, reached: Sequence[LayerDescription]
) -> LayerDescription:
    """The first layer of the user's own code that its output goes through, before any that has a gradient."""
    downstream = {last.path}
    for layer in called(context):
        if layer not in reached and not downstream.isdisjoint(layer.inputs):
            if layer.base in ("Lambda", "Layer") and not last.path.startswith(f"{layer.path}/"):
                return layer
            downstream.add(layer.path)
    return last


def _with_modes(context: Context) -> list[LayerDescription]:
    kinds = (*_DROPOUTS, "BatchNormalization")
    return [
        layer for layer in called(context) if layer.base in kinds and _tap(context, f"{layer.path}/output")
    ]


@rule(
    taps=_with_modes,
    order=45,
    lacking=needs("outputs of layers"),
    applies=lambda context: any(
        layer.base in (*_DROPOUTS, "BatchNormalization") for layer in called(context)
    ),
    names_cause=True,
    follows=("eval-skew", "wrong-mode"),
)
def wrong_mode(context: Context) -> Iterator[Suspect]:
    lagging = False
    for layer in _with_modes(context):
        is_dropout = layer.base in _DROPOUTS
        found = _of_dropout(context, layer) if is_dropout else _of_normalization(context, layer)
        if found is None and not is_dropout and not lagging:  # the later ones get wrong inputs from the first
            lagging = (found := _lag(context, layer)) is not None
        if found is not None:
            yield _at(context, layer, f"{layer.path}/output", *found)


_TRAINING = "Call the model with training=True in the training step, and pass that on to its layers."
#: Keras 3 keeps one layer's `training=False` for the later layers of a functional model.
_TRAINING_IN_FIT = (
    "Remove training=False from the call of this layer, and from those before it, since Keras may carry it on. "
    "A train_step of your own must pass training=True."
)
_INFERENCE = (
    "Don't fix training=True in the layer's call. Pass on the `training` that the model is called with."
)


def _to_train(context: Context) -> str:
    return _TRAINING_IN_FIT if context.model and context.model.fits else _TRAINING


def _of_dropout(context: Context, layer: LayerDescription) -> tuple[str, str] | None:
    def drops(mode: str) -> bool | None:
        """Whether it changes its input, if that is known."""
        source = layer.inputs[0] if layer.inputs else None
        before, after = _tap(context, f"{source}/output", mode), _tap(context, f"{layer.path}/output", mode)
        if (
            before is None
            or after is None
            or not np.array_equal(before.trend["records"], after.trend["records"])
        ):
            return None
        usable = before.trend.clean & (before.trend.l2 > 0)
        if before.trend["records"][usable].sum() < (_FEWEST_RECORDS if mode == "train" else 1):
            return None
        old, new = (series.trend.part(usable).total() for series in (before, after))
        # A cast to half precision adds a few zeros too.
        added = (new["zeros"][0] - old["zeros"][0]) / (old["count"][0] - old["zeros"][0])
        return (
            True
            if added > layer.settings["rate"] / 2
            else False
            if added < 1e-4 * layer.settings["rate"]
            else None
        )

    if not layer.trainable or not layer.settings.get("rate") or _is_for_inference(context, layer):
        return None
    if drops("train") is False:
        return f"It drops nothing in training, though its rate is {layer.settings['rate']:.2g}.", _to_train(
            context
        )
    if drops("eval"):
        return f"It drops {layer.settings['rate']:.0%} of its inputs in validation too.", _INFERENCE
    return None


def _is_for_inference(context: Context, layer: LayerDescription) -> bool:
    """Whether it is in a nested model that rightly runs so: a teacher, or one with moving statistics from before."""
    beside = [one for one in called(context) if one.path.startswith(f"{layer.path.partition('/')[0]}/")]
    weights = [weight for one in beside for weight in one.weights if weight.trainable]
    if weights and _trained(context) and all(weight.has_gradient is None for weight in weights):
        return True
    means = (_tap(context, f"{one.path}/moving_mean") for one in beside)
    return any(series.trend["l2_max"][0] > 0 for series in means if series)


def _of_normalization(context: Context, layer: LayerDescription) -> tuple[str, str] | None:
    train, other = (_tap(context, f"{layer.path}/moving_mean", mode) for mode in ("train", "eval"))
    if train is None or not layer.trainable or len(train.trend) < _FEWEST_RECORDS:
        return None
    variance = _tap(context, f"{layer.path}/moving_variance")
    unmoved = variance and (variance.trend["min"] == 1).all() and (variance.trend["max"] == 1).all()
    # One that no optimizer trains, as in a target network, is rightly run for inference.
    trains = not any(weight.trainable and weight.has_gradient is None for weight in layer.weights)
    if unmoved and trains and is_zero(train.trend).all():
        return "Its moving statistics never leave their first values, so it does not normalize.", _to_train(
            context
        )
    # A point of validation is one pass. Restored weights may change them once within it, but not at every step.
    passes = np.flatnonzero(other.trend["l2_max"] > other.trend["l2_min"]) if other else np.empty(0, int)
    if other and len(passes):
        steps = int(other.trend["first_step"][passes[0]]) + np.arange(_FEWEST_RECORDS)
        records = context.history.stats([other.name], "eval", steps.tolist()).drop_duplicates("step")
        if records["l2"].nunique() < _FEWEST_RECORDS or records["train_step"].nunique() > 1:
            return None
        return "Its moving statistics change during validation, so it runs there as in training.", _INFERENCE
    return None


def _lag(context: Context, layer: LayerDescription) -> tuple[str, str] | None:
    train, other = (_tap(context, f"{layer.path}/output", mode) for mode in ("train", "eval"))
    if train is None or other is None or not layer.trainable or not (gap := validation_gap(context)):
        return None
    latest = other.trend.part(slice(-1, None))
    end = max(int(np.searchsorted(train.trend["at"], latest["until"][0], "right")), 1)
    then = train.trend.part(slice(max(end - 3, 0), end)).total()
    (mean, std), (own_mean, own_std) = ((one["mean"][0], one["std"][0]) for one in (then, latest))
    if not (abs(own_mean - mean) > _LAG_SHIFT * std or not std / _LAG_RATIO < own_std < std * _LAG_RATIO):
        return None
    momentum = layer.settings.get("momentum", 0.99)
    message = (
        f"Its moving statistics lag: its outputs have a mean of {mean:.3g} and a deviation of {std:.3g} in training, "
        f"but {own_mean:.3g} and {own_std:.3g} in validation.{gap}"
    )
    lower = max(1 - 10 * (1 - momentum), 0.5)
    advice = f"Lower its momentum from {momentum:g} to {lower:.3g}, or train for more steps."
    return message, advice


def _masks(context: Context) -> list[Series]:
    return [series for series in context.series() if series.tap.stored_role == "mask"]


@rule(
    taps=_masks,
    order=135,
    lacking=needs("masks"),
    applies=lambda context: any(layer.gets_mask for layer in called(context)),
    names_cause=True,
)
def mask_dropped(context: Context) -> Iterator[Suspect]:
    padded = max(_masks(context), key=lambda series: series.trend.total().zero_share[0])
    if (share := padded.trend.total().zero_share[0]) < _PADDING:
        return
    layers = called(context)
    by_path = {layer.path: layer for layer in layers}
    #: By the path of each layer whose output has lost the mask, the layer that dropped it.
    lost: dict[str | None, LayerDescription] = {}
    for layer in layers:
        source = by_path.get(layer.inputs[0] or "") if layer.inputs else None
        dropper = next((lost[path] for path in layer.inputs if path in lost), None)
        has_parts = any(path.startswith(f"{layer.path}/") for path in by_path)
        drops = layer.gets_mask and not (layer.takes_mask or layer.gives_mask or has_parts)
        dropper = dropper or (layer if drops else None)
        if dropper is None or layer.gives_mask or (layer.gets_mask and layer.takes_mask):
            continue
        pools = source is not None and len(layer.shape or ()) < len(source.shape or ())
        if layer.base in _OVER_TIME or (pools and layer.base.startswith(("Flatten", "Global"))):
            user = "uses" if layer is dropper else f"{layer.path!r} then uses"
            message = f"It drops the mask, and {user} the padding, which is {share:.0%} of the positions."
            advice = (
                "Use a layer that takes a mask, such as GlobalAveragePooling1D or an LSTM."
                if layer is dropper
                else f"Pass the mask to {layer.path!r} yourself. In a layer of your own, set supports_masking = True."
            )
            yield _at(context, dropper, f"{dropper.path}/output", message, advice)
            return
        lost[layer.path] = dropper
