"""Rules for the data that a model gets: its scale, and how validation data relates to training data."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from capture._analysis.checks import samples
from capture._analysis.checks.rule import Context, Finding, Suspect, UnjudgedError, located, needs, rule
from capture._analysis.checks.rules import NO_VALIDATION
from capture._analysis.checks.rules.loss import has_diverged, learns_anyway, validation_gap
from capture._core.description import LayerDescription
from capture._core.record import Array, Record

#: The scale of their input doesn't matter to these.
_NORMALIZING = ("BatchNormalization", "LayerNormalization", "GroupNormalization", "RMSNormalization")
_HUGE, _LARGE, _SMALL = 30.0, 10.0, 0.01
_STUCK, _WILD = 0.9, 3.0  # times the loss of a constant prediction: at the end, and at the start
_OFF_CENTRE = 10.0  # standard deviations

_GROSS_RATIO, _SKEW_RATIO, _SKEW_SHIFT = 10.0, 1.8, 0.75
_FEWEST_ROWS = 32

_LEAKED, _DUPLICATED = (
    0.1,
    0.5,
)  # of the validation examples: the least that counts, and the most that duplicates explain
_FEWEST_LEAKS = 5


def first_layers(context: Context) -> list[LayerDescription]:
    """Those with weights that get the data itself."""
    layers = context.model.layers if context.model else ()
    return [layer for layer in layers if f"{context.prefix}{layer.path}/input/sample" in context.taps]


def inputs_of(context: Context, layer: LayerDescription, *modes: str) -> Array:
    found = samples.rows(samples.records(context, f"{layer.path}/input/sample", *[modes] * bool(modes)))
    finite: Array = found[np.isfinite(found).all(axis=1)]
    return finite


def _takes_numbers(layer: LayerDescription) -> bool:
    """And not ids. A layer of the user's may do anything with its input."""
    return layer.base not in ("Embedding", "Layer", "Model", "object")


@rule(
    taps=first_layers,
    order=5,
    lacking=needs("sample of the inputs"),
    names_cause=True,
    whole_run=True,
    doubt=learns_anyway,
)
def input_scale(context: Context) -> Iterator[Suspect]:
    """Only if the model has not learned well: Adam often gets over such a start."""
    assert context.model is not None
    if samples.has_learned(context):
        return
    error = samples.final_error(context)
    for layer in filter(_takes_numbers, first_layers(context)):
        after = [other.base for other in context.model.layers if layer.path in other.inputs]
        x = inputs_of(context, layer)
        normalized = layer.base in _NORMALIZING or (
            layer.activation == "linear" and set(after) & set(_NORMALIZING)
        )
        if normalized or len(x) < 2 or not any(weight.trainable for weight in layer.weights):
            continue
        size, spread = np.sqrt(np.square(x).mean()), np.sqrt(x.var(axis=0).mean())
        suffers = layer.activation in ("tanh", "sigmoid") or _is_harmed(context)
        if size > (_LARGE if suffers else _HUGE if error is None or samples.has_failed(context) else np.inf):
            fault = f"Its inputs run from {x.min():.3g} to {x.max():.3g}, where its weights expect a size of about 1."
        elif 0 < np.abs(x).max() < _SMALL * 3 and spread < _SMALL:
            fault = f"Its inputs vary by only {spread:.2g}, where its weights expect about 1."
        elif suffers and size > _OFF_CENTRE * spread > 0:
            fault = f"Its inputs vary by only {spread:.2g}, around a size of {size:.3g}."
        else:
            continue
        if error is not None:
            fault += f" The loss ends at {error:.2g} times that of a constant prediction."
        advice = "Scale each feature to a mean of 0 and a variance of 1, as keras.layers.Normalization does."
        step = context.steps[0] if context.steps else None
        finding = Finding("", f"{context.prefix}{layer.path}/input/sample", step, fault, advice)
        yield Suspect(located(finding, layer), is_located=True)


def _is_harmed(context: Context) -> bool:
    """Whether the loss starts far too high, or ends no better than that of a constant prediction."""
    starts = [one.error(one.steps == one.steps[0]) for one in samples.compared(context)]
    end = samples.final_error(context)
    wild = any(error.relative > _WILD for error in starts if error)
    return wild or has_diverged(context) or (end is not None and end > _STUCK)


def _validated(context: Context, name: str) -> bool:
    return context.find(context.prefix + name, ["eval"]) is not None


@rule(
    taps=lambda context: [
        one for one in first_layers(context) if _validated(context, f"{one.path}/input/sample")
    ],
    order=6,
    lacking=NO_VALIDATION,
    names_cause=True,
)
def eval_skew(context: Context) -> Iterator[Suspect]:
    gap = validation_gap(context)
    for layer in filter(_takes_numbers, first_layers(context)):
        train, other = inputs_of(context, layer, "train"), inputs_of(context, layer, "eval")
        if min(len(train), len(other)) < _FEWEST_ROWS or train.shape[1] != other.shape[1] or not train.std():
            continue
        ratio = max(other.std() / train.std(), train.std() / other.std()) if other.std() else 1
        shift = np.sqrt(np.square(other.mean(axis=0) - train.mean(axis=0)).mean() / train.var(axis=0).mean())
        # A series with a trend goes on where training ended, and its later part is narrower.
        goes_on = (
            other.std() < train.std() and abs(other.mean() - train.mean()) < 4 * train.std() and shift > 1
        )
        harmed = gap is not None and (ratio > _SKEW_RATIO or shift > _SKEW_SHIFT) and not goes_on
        if harmed or (ratio > _GROSS_RATIO and not goes_on):
            message = (
                f"Its inputs have a mean of {train.mean():.3g} and a deviation of {train.std():.3g} in training, but "
                f"{other.mean():.3g} and {other.std():.3g} in validation.{gap or ''}"
            )
            advice = "Prepare the validation data with the same code and constants as the training data."
            finding = Finding("", f"{context.prefix}{layer.path}/input/sample", None, message, advice, "eval")
            yield Suspect(located(finding, layer), is_located=True)


def _validation(context: Context) -> list[Record]:
    """Only that of `fit`, which has epochs, or between the steps of a loop. One may well evaluate on training data."""
    found = samples.records(context, "health/examples", ("eval",))
    last = context.steps[1] if context.steps else 0
    by_hand = context.model is not None and not context.model.fits
    return [one for one in found if one.epoch is not None or (by_hand and (one.train_step or 0) < last)]


@rule(
    taps=lambda context: [True] * _validated(context, "health/examples"),
    order=140,
    lacking=NO_VALIDATION,
    names_cause=True,
)
def data_leak(context: Context) -> Iterator[Suspect]:
    if not (validation := context.once(_validation)):
        raise UnjudgedError(NO_VALIDATION)
    # A script may well go on to train on all its data.
    until = max(one.train_step or 0 for one in validation)
    seen = [one for one in samples.records(context, "health/examples", ("train",)) if one.step <= until]
    if not seen:
        raise UnjudgedError(needs("sample of the training examples"))
    train, other = _distinct(samples.rows(seen)), _distinct(samples.rows(validation))
    first_pass = samples.rows([one for one in validation if one.train_step == validation[0].train_step])
    # Where there are few possible inputs, they recur by right, and then they do within one pass too.
    if len(_distinct(first_pass)) < 0.95 * len(first_pass) or not len(train):
        return
    leaks = int(_among(other, train).sum())
    # Of training only a sample is known. Each epoch has at most this many examples.
    epochs = {one.epoch for one in seen}
    steps = (until - seen[0].step + 1) / (max(filter(None, epochs), default=0) + 1)
    known = min(len(train) / (steps * len(seen[0].value) * context.history.replicas), 1)
    if leaks >= _FEWEST_LEAKS and leaks >= _LEAKED * known * len(other):
        message = (
            f"{leaks} of {len(other)} validation examples are among the {len(train):,} training examples that were "
            "sampled, so validation tells too little about new data."
        )
        advice = "Split the data before you shuffle, repeat or oversample it, and validate on the other part."
        few = leaks < _DUPLICATED * known * len(other)
        doubt = "But so few may be duplicates in the data set." if few else None
        yield Suspect(
            Finding("", validation[0].name, None, message, advice, "eval"), is_located=True, doubt=doubt
        )


_SAME = 1e-6  # of the typical sum. The order of a float32 sum may depend on the size of its batch


def _distinct(sums: Array) -> Array:
    """One row for each example, by its first sum."""
    sums = sums[np.isfinite(sums).all(axis=1)]
    sums = sums[np.argsort(sums[:, 0])]
    apart = np.abs(np.diff(sums, axis=0, prepend=np.inf)).max(axis=1, initial=0) > _SAME * np.abs(sums).mean()
    distinct: Array = sums[apart]
    return distinct


def _among(sums: Array, known: Array) -> Array:
    """Whether each is one of these, which are sorted by their first sum."""
    places = np.searchsorted(known[:, 0], sums[:, 0])[:, None] + np.arange(-2, 2)
    gaps = np.abs(known[places.clip(0, len(known) - 1)] - sums[:, None]).max(axis=2).min(axis=1)
    found: Array = gaps <= _SAME * np.abs(known).mean()
    return found
