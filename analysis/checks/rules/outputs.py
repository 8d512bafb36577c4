"""Rules for how a model's last layer, its loss and its targets fit together."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from capture._analysis.checks import samples
from capture._analysis.checks.rule import Context, Finding, Suspect, located, needs, rule
from capture._analysis.checks.rules.activations import is_strained
from capture._analysis.checks.rules.gradients import hardly_moves
from capture._analysis.checks.samples import BINARY, CATEGORICAL, CROSSENTROPIES, DISTANCES, SPARSE, Compared
from capture._core.description import LayerDescription, LossDescription, Shape

_UNIT = (0.0, 1.0)
_RANGES = {
    **dict.fromkeys(("sigmoid", "hard_sigmoid", "softmax"), _UNIT),
    **dict.fromkeys(("tanh", "hard_tanh", "softsign"), (-1.0, 1.0)),
    **dict.fromkeys(("relu", "softplus", "exponential"), (0.0, math.inf)),
    "relu6": (0.0, 6.0),
    "elu": (-1.0, math.inf),
    "selu": (-1.76, math.inf),
}
#: Layers that leave the range of their input as it is.
_RESHAPING = ("Flatten", "Reshape", "Permute", "Identity")
_OUT_OF_REACH = 0.05  # of the targets' variance
_SOME = 0.1  # of the rows
_SOFT = 0.25  # noise on labels, as GANs use it
_SLACK = 0.01  # for rounding, in half precision too

#: The layer at fault, the evidence, the advice, and whether the change is one to the loss.
Mismatch = tuple[LayerDescription | None, str, str, bool]


def described_losses(context: Context) -> tuple[LossDescription, ...]:
    return context.model.losses if context.model else ()


_LACKING = needs("targets and outputs of a Keras loss, or of one that subtracts them")


@rule(
    taps=lambda context: [*samples.compared(context), *filter(_repeats, described_losses(context))],
    order=2,
    lacking=_LACKING,
    names_cause=True,
    follows=("broadcast-loss",),
)
def output_mismatch(context: Context) -> Iterator[Suspect]:
    """One finding for each loss: that of the first test that it fails."""
    for loss in filter(_repeats, described_losses(context)):
        message = (
            f"Its outputs have the shape {_shape(loss.output_shape)} and the targets {_shape(loss.target_shape)}, so "
            f"{loss.name} compares each output with several targets, or the reverse."
        )
        advice = "Give the outputs the targets' shape, as with return_sequences=False or a Flatten layer."
        finding = Finding(
            "", f"{context.prefix}health/loss", context.steps[0] if context.steps else None, message, advice
        )
        yield Suspect(located(finding, samples.last_layer(context, loss)), is_located=True)
    for one in samples.compared(context):
        head, learned = _head(context, one.layer), samples.has_learned(context)
        tests = (
            _constant(one, head),
            _widths(one),
            _labels(one),
            _probabilities(one, head, learned),
            _dropped_logits(context, head, learned),
            _reach(one, head, learned),
            _scale(context, one),
        )
        if mismatch := next((found for test in tests for found in test), None):
            layer, message, advice, of_loss = mismatch
            line = one.loss.line if of_loss or layer is None else None
            yield Suspect(located(one.finding(message, advice), layer, line), is_located=True)


def _repeats(loss: LossDescription) -> bool:
    """Whether an example has more rows of outputs than of targets or the reverse, as a sequence has."""
    shapes = [
        shape[1:] for shape in (loss.target_shape, loss.output_shape) if shape and None not in shape[1:]
    ]
    sizes = {math.prod(extent or 0 for extent in shape) for shape in shapes}
    elementwise = loss.is_stock and loss.name in (*DISTANCES, *BINARY)
    return (
        elementwise
        and len(sizes) > 1
        and len({math.prod(n or 0 for n in shape[:-1]) for shape in shapes}) > 1
    )


def _head(context: Context, last: LayerDescription | None) -> list[LayerDescription]:
    """The layers that shape the output after the last weights have been applied, last first."""
    head = []
    while last is not None and context.model and last not in head:
        if last.base == "TimeDistributed":
            last = next(
                (one for one in context.model.layers if one.path.rpartition("/")[0] == last.path), last
            )
        if last.base not in _RESHAPING and (last.activation != "linear" or last.weights):
            head.append(last)
        passes_on = last.base in (*_RESHAPING, "Dropout") or (last.activation and not last.weights)
        last = context.model.by_path.get(last.inputs[0] or "") if passes_on and last.inputs else None
    return head


def _activation(head: list[LayerDescription]) -> str | None:
    """A layer of the user's may do anything after its activation."""
    return head[0].activation if head and head[0].type == head[0].base else None


def _span(one: Compared) -> str:
    return f"The targets run from {one.targets.min():.3g} to {one.targets.max():.3g}."


def _bounds(bounds: tuple[float, float]) -> str:
    low, high = bounds
    return f"nothing below {low:g}" if high == math.inf else f"only {low:g} to {high:g}"


def _fitting(one: Compared) -> str:
    """The change to the last activation that suits the loss and the targets."""
    if one.loss.from_logits or one.name not in CROSSENTROPIES:
        binary = one.name not in CROSSENTROPIES and np.isin(one.targets, _UNIT).all()
        return "Use a sigmoid in place of the activation." if binary else "Remove the activation."
    return f"End the model with a {'sigmoid' if one.name in BINARY else 'softmax'}, and with no other activation."


def _constant(one: Compared, head: list[LayerDescription]) -> Iterator[Mismatch]:
    """The output, or the loss, is the same whatever the weights are."""
    if one.outputs.shape[1] > 1:
        return
    softmax = next((layer for layer in head if layer.activation == "softmax"), None)
    if one.name in (*CATEGORICAL, *SPARSE):
        classes = len(np.unique(one.targets))
        advice = (
            "For two classes, use a sigmoid and binary_crossentropy."
            if np.isin(one.targets, _UNIT).all()
            else f"Give it a unit for each of the {classes} classes, with a softmax and {SPARSE[0]}."
            if (one.targets % 1 == 0).all() and classes < len(one.targets) / 4
            else "To predict a number, use no activation and mean_squared_error."
        )
        message = f"It has one unit, so {one.name} is the same for any output. {_span(one)}"
        yield softmax or one.layer, message, advice, softmax is None
    elif (softmax and (softmax.shape or (1,))[-1] == 1) or (
        _activation(head) is None and (one.outputs == 1).all()
    ):
        why = "Its softmax has one unit, so it" if softmax else "It"
        yield softmax or one.layer, f"{why} always gives 1. {_span(one)}", _fitting(one), False


def _widths(one: Compared) -> Iterator[Mismatch]:
    units, width = one.outputs.shape[1], one.targets.shape[1]
    if one.name in (*DISTANCES, *BINARY) and one.loss.is_stock and units != width:
        advice = f"Give it {width} unit{'s' * (width > 1)}."
        if width == 1 and (one.targets % 1 == 0).all() and 1 < one.targets.max() < units:
            advice = f"The targets look like classes, so use {SPARSE[0]}."
        message = (
            f"It gives {units} number{'s' * (units > 1)} where the targets have {width}, so {one.name} compares "
            "each with all of the others."
        )
        yield one.layer, message, advice, False


def _labels(one: Compared) -> Iterator[Mismatch]:
    targets, regression = one.targets, "To predict a number, use mean_squared_error and no activation."
    outside = np.mean((targets < -_SOFT) | (targets > 1 + _SOFT))
    if one.name in (*BINARY, *CATEGORICAL) and outside > _SLACK:
        advice = f"Scale the targets to that range. {regression}"
        if (targets % 1 == 0).all() and len(labels := np.unique(targets)) <= 2:
            advice = f"Turn the labels {' and '.join(f'{label:.0f}' for label in labels)} into 0 and 1."
        yield one.layer, f"{one.name} needs targets from 0 to 1. {_span(one)}", advice, True
    elif one.name in CATEGORICAL and (share := np.mean(targets.sum(axis=1) > 1.5)) > _SOME:
        message = (
            f"{one.name} needs one class for each example, and {share:.0%} of the examples have several."
        )
        yield one.layer, message, "Use a sigmoid and binary_crossentropy.", True
    elif one.name in SPARSE and np.mean(targets % 1 != 0) > _SOME:
        yield (
            one.layer,
            f"{one.name} needs whole numbers as targets, and drops their fractions.",
            regression,
            True,
        )
    elif one.name in SPARSE and (classes := (one.loss.output_shape or (0,))[-1]):
        highest = targets[targets != one.loss.ignored].max(initial=0)
        if highest >= classes:
            message = (
                f"It has {classes} units, for the labels 0 to {classes - 1}, and a label is {highest:.0f}."
            )
            yield one.layer, message, f"Count the labels from 0, or give it {highest + 1:.0f} units.", False


def _probabilities(one: Compared, head: list[LayerDescription], learned: bool) -> Iterator[Mismatch]:
    outputs, activation = one.outputs, _activation(head)
    low, high = outputs.min(), outputs.max()
    within = low >= 0 and high <= 1 + _SLACK
    sums_to_one = within and outputs.shape[1] > 1 and np.allclose(outputs.sum(axis=1), 1, atol=_SLACK)
    squashing = [layer for layer in head if layer.activation in _RANGES]
    if head and head[0].base == "Dropout" and head[0].settings.get("rate") and squashing + head[1:]:
        message = f"It comes last, so it sets {head[0].settings['rate']:.0%} of the model's outputs to 0."
        yield head[0], message, "Move it before the last layer with weights, or remove it.", False
    if len(squashing) > 1 and _RANGES[squashing[0].activation or ""] == _UNIT:
        outer, inner = (layer.activation for layer in squashing[:2])
        # A softmax after a ReLU can still tell the classes apart, as long as no class's unit is stuck at 0.
        if outer != "softmax" or _RANGES[inner or ""][1] < math.inf:
            message = (
                f"Its {inner} is followed by a {outer}, whose outputs then stay from {low:.2g} to {high:.2g}."
            )
            yield squashing[1], message, "Remove this activation.", False
        elif not learned:
            message = (
                f"Its {inner} comes before the softmax, so a class whose logit is below 0 gets no gradient."
            )
            yield squashing[1], message, "Remove this activation.", False
    elif sums_to_one and low > 0:
        # Probabilities differ by 1 at most, so their softmaxes differ by a factor of e at most, and sure ones by that.
        spread = np.log(outputs.max(axis=1) / outputs.min(axis=1))
        if spread.max() <= 1 + _SLACK and np.median(spread[one.late]) > 0.8:
            message = f"Its softmax is given probabilities, so its outputs stay from {low:.2g} to {high:.2g}."
            yield one.layer, message, "Apply only one softmax.", False
    if one.name not in CROSSENTROPIES or one.loss.from_logits is None:
        return
    layer, kind = head[0] if head else None, "sigmoid" if one.name in BINARY else "softmax"
    if one.loss.from_logits:
        if activation in ("sigmoid", "softmax") or sums_to_one:
            message = f"It gives probabilities, and {one.name} takes them for logits."
            yield layer, message, "Remove the activation, or pass from_logits=False.", False
        elif activation in _RANGES and (kind == "sigmoid" or _RANGES[activation][1] <= 1):
            message = f"The loss takes logits, and its {activation} gives {_bounds(_RANGES[activation])}."
            yield layer, message, "Remove the activation.", False
    elif not within or (
        activation is not None and _RANGES.get(activation) != _UNIT and activation != "exponential"
    ):
        gives = f"Its {activation} gives" if activation not in (None, "linear") else "It gives"
        message = f"{gives} values from {low:.3g} to {high:.3g}, and {one.name} takes them for probabilities."
        yield layer, message, _fitting(one), False
    elif activation == "sigmoid" and kind == "softmax":
        # Keras trains these as if they summed to 1, so nothing draws them to the probabilities.
        sums = outputs[one.late].sum(axis=1)
        if np.mean(np.abs(sums - 1) > 0.1) > 2 * _SOME:
            message = (
                f"Its sigmoid's outputs sum to between {sums.min():.2g} and {sums.max():.2g}, and {one.name} takes "
                "them for probabilities that sum to 1."
            )
            yield layer, message, _fitting(one), False


def _dropped_logits(context: Context, head: list[LayerDescription], learned: bool) -> Iterator[Mismatch]:
    """The layer after a dropout may name the dropout's input as its own, so this goes by the order of the layers."""
    if learned or context.model is None or len(head) < 2 or _activation(head) not in ("sigmoid", "softmax"):
        return
    layers = context.model.layers
    for layer in layers[layers.index(head[-1]) : layers.index(head[0])]:
        if layer.base == "Dropout" and layer.settings.get("rate") and head[-1].path in layer.inputs:
            message = f"It sets {layer.settings['rate']:.0%} of the logits to 0, whatever the input."
            yield layer, message, "Move it before the last layer with weights, or remove it.", False


def _reach(one: Compared, head: list[LayerDescription], learned: bool) -> Iterator[Mismatch]:
    """The output is to equal the targets, and can't."""
    targets, outputs, activation = one.targets, one.outputs, _activation(head)
    if targets.shape != outputs.shape or one.name not in (*DISTANCES, *BINARY, None):
        return
    layer, late, spread = head[0] if head else None, outputs[one.late], targets.var(axis=0).mean()
    bounds = _RANGES.get(activation or "")
    if activation is None:  # it is known by the bound at which its outputs pile up
        piled = np.mean(np.abs(late) > 0.9) > _SOME and np.abs(outputs).max() <= 1
        bounds = (0.0 if outputs.min() >= 0 else -1.0, 1.0) if piled else None
    if bounds is None:
        return
    if one.name is None and not np.isin(np.round(late, 2), bounds).mean() > _SOME:
        return  # a loss of the user's may want something else, unless it drives the outputs to their bounds
    what = f"Its {activation}" if activation else "It"
    if np.square(targets - targets.clip(*bounds)).mean() > _OUT_OF_REACH * spread:
        advice = "Remove the activation" + ", and use mean_squared_error" * (one.name in BINARY) + "."
        yield layer, f"{what} gives {_bounds(bounds)}. {_span(one)}", advice, False
    elif activation == "softmax" and np.mean(np.abs(targets.sum(axis=1) - 1) > 0.1) > 2 * _SOME and one.name:
        sums = targets.sum(axis=1)
        message = f"Its softmax's outputs sum to 1, and the targets to between {sums.min():.3g} and {sums.max():.3g}."
        yield layer, message, "Use a sigmoid in place of the activation.", False
    elif activation == "relu" and not learned and (wanted := targets[one.late] > 0).any():
        # Such an output has no gradient. A unit that is only near 0 may be right.
        missed = np.square(targets[one.late] * (late == 0)).mean()
        if missed > 4 * _OUT_OF_REACH * spread and (share := np.mean(late[wanted] == 0)) > _SOME:
            message = (
                f"Its relu is stuck at 0 for {share:.0%} of the targets above 0, and passes them no gradient."
            )
            yield layer, message, _fitting(one), False


def _scale(context: Context, one: Compared) -> Iterator[Mismatch]:
    """Behind a tanh or sigmoid, this is the matter of `saturated-units`, and with tiny steps that of `update-ratio`."""
    if (short := samples.shortfall(context, one)) and not (
        is_strained(context, one) or hardly_moves(context)
    ):
        yield one.layer, short, "Scale the targets to a mean of 0 and a variance of 1.", True


@rule(taps=described_losses, order=1, lacking=_LACKING, names_cause=True)
def broadcast_loss(context: Context) -> Iterator[Suspect]:
    for loss in described_losses(context):
        if loss.broadcast:
            message = (
                f"The loss broadcasts targets of shape {_shape(loss.target_shape)} against outputs of shape "
                f"{_shape(loss.output_shape)}, to {_shape(loss.broadcast)}. So it compares each output with the "
                "targets of all examples."
            )
            advice = "Give both the same shape, as with tf.reshape(targets, tf.shape(outputs))."
            step = context.steps[0] if context.steps else None
            finding = Finding("", f"{context.prefix}health/loss", step, message, advice)
            yield Suspect(located(finding, samples.last_layer(context, loss), loss.line), is_located=True)


def _shape(shape: Shape | None) -> str:
    return str(tuple(shape or ())).replace("None", "N")
