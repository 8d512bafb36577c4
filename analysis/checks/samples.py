"""What `what="health"` sampled of a model's data, read back for the rules.

The main thing is a `Compared`: rows of the targets and outputs that one loss was given. From those it tells how well
the model has learned, as its loss over the loss of the best constant prediction.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from capture._analysis.checks.rule import LEARNING, Context, Finding
from capture._core.description import LayerDescription, LossDescription
from capture._core.record import Array, Record

_MOST_RECORDS = 1024  # of one tap. Of more, only those of the first and the latest steps are read
_LATE_STEPS, _LATE_ROWS = 3, 64  # the fewest that stand for the end of training
LEARNED = 0.1  # of the loss of a constant prediction
_UNLEARNED = 0.5
_FAR = 10.0  # the size of targets over that of outputs, and over the 1 that outputs start at
_TINY = 1e-7  # Keras's epsilon

BINARY = ("binary_crossentropy", "binary_focal_crossentropy")
CATEGORICAL = ("categorical_crossentropy", "categorical_focal_crossentropy")
SPARSE = ("sparse_categorical_crossentropy",)
CROSSENTROPIES = (*BINARY, *CATEGORICAL, *SPARSE)
_SQUARED = ("mean_squared_error", "huber", "log_cosh")
#: Those that are least where the output equals the target.
DISTANCES = (
    *_SQUARED,
    "mean_absolute_error",
    "mean_absolute_percentage_error",
    "mean_squared_logarithmic_error",
    "poisson",
)


def records(context: Context, name: str, modes: tuple[str, ...] = LEARNING) -> list[Record]:
    """Those of one of the model's samples, in order of step. `name` lacks the model's prefix."""
    if (series := context.find(context.prefix + name, modes)) is None:
        return []
    trend = series.trend
    spans = [(int(trend["first_step"].min()), int(trend["last_step"].max()))]
    if trend["records"].sum() > _MOST_RECORDS:
        kept = trend["kept_step"][~np.isnan(trend["kept_step"])]
        spans = [(int(step), int(step)) for step in np.unique([*kept[:32], *kept[-128:]])]
    found = context.history.records_in(series.mode, {series.name: spans})
    return [one for one in found if isinstance(one.value, np.ndarray) and one.value.ndim == 2]


def rows(found: list[Record]) -> Array:
    """Their rows as one matrix. An eager model may get rows of several widths, and then the first one counts."""
    if not found:
        return np.empty((0, 1))
    return np.concatenate(
        [one.value for one in found if one.value.shape[1] == found[0].value.shape[1]], dtype=float
    )


@dataclass(frozen=True, eq=False)
class Compared:
    loss: LossDescription
    layer: LayerDescription | None  # that gave the outputs
    tap: str
    mode: str
    #: A row of each for each example, or for each of its tokens or pixels. One with a NaN, an Inf or no weight
    #: is left out.
    targets: Array
    outputs: Array
    weights: Array  # with which the loss counts each row
    steps: Array

    @property
    def name(self) -> str | None:
        """That of the loss, if it tells what the loss computes. One of plain ops subtracts the two."""
        return self.loss.name if self.loss.is_stock else None if self.loss.name else "mean_squared_error"

    @functools.cached_property
    def late(self) -> Array:
        """Whether each row is of the last quarter of training, or of the last half where that gives too few."""
        steps = np.unique(self.steps)
        for share in (1 / 4, 1 / 2):
            late: Array = self.steps >= min(
                steps[-_LATE_STEPS:][0], steps[-1] - share * (steps[-1] - steps[0])
            )
            if late.sum() >= _LATE_ROWS:
                break
        return late

    def finding(self, message: str, advice: str) -> Finding:
        return Finding("", self.tap, int(self.steps[0]), message, advice, self.mode)

    def error(self, chosen: Array) -> Error | None:
        """That of these rows, or `None` if the loss is not known or the targets are all alike."""
        if (measure := self._measure()) is None:
            return None
        of_rows, outputs, constant = measure
        weights = self.weights[chosen] / self.weights.mean()
        own, baseline = (of_rows(one)[chosen] * weights for one in (outputs, constant))
        if not len(own) or not np.isfinite(own.sum() + baseline.sum()) or baseline.mean() < _TINY * 10:
            return None
        doubt = np.std(own - baseline) / np.sqrt(len(own)) / baseline.mean()
        return Error(float(own.mean()), float(baseline.mean()), float(doubt))

    def _measure(self) -> tuple[Callable[[Array], Array], Array, Array] | None:
        """The loss of each row as a function of the outputs, the outputs as it takes them, and the best constant."""
        name, targets, outputs = self.name, self.targets, self.outputs
        if name in SPARSE and targets.shape[1] == 1:
            targets = (targets == np.arange(outputs.shape[1])).astype(float)
        if targets.shape != outputs.shape or not np.ptp(targets, axis=0).any():
            return None
        weighted = targets * self.weights[:, None] / self.weights.mean()
        mean = weighted.mean(axis=0, keepdims=True)
        if name in CROSSENTROPIES:
            logits = self.loss.from_logits and (outputs.min() < 0 or outputs.max() > 1)
            if name in BINARY:
                outputs = 1 / (1 + np.exp(-outputs)) if logits else outputs
                return (
                    lambda p: -(targets * _log(p) + (1 - targets) * _log(1 - p)).mean(axis=1),
                    outputs,
                    mean,
                )
            if outputs.shape[1] != (self.loss.output_shape or (0,))[-1]:
                return None  # the sample has only some of the classes
            # From the other rows alone, or with many classes the constant would know each row's own.
            mean = weighted.sum(axis=0) - weighted + 0.5
            outputs = np.exp(outputs - outputs.max(axis=1, keepdims=True)) if logits else outputs
            return lambda p: -(targets * _log(p / p.sum(axis=1, keepdims=True))).sum(axis=1), outputs, mean
        if name in ("mean_absolute_error", "mean_absolute_percentage_error"):
            return lambda p: np.abs(targets - p).mean(axis=1), outputs, _median(targets, self.weights)
        return (lambda p: np.square(targets - p).mean(axis=1), outputs, mean) if name in DISTANCES else None


@dataclass(frozen=True)
class Error:
    own: float
    constant: float  # of the best constant prediction
    doubt: float  # the standard error of `relative`

    @property
    def relative(self) -> float:
        return self.own / self.constant


def _median(targets: Array, weights: Array) -> Array:
    """Of each column, as one row."""
    order = np.argsort(targets, axis=0)
    middle = np.argmax(np.cumsum(weights[order], axis=0) >= weights.sum() / 2, axis=0)
    return np.take_along_axis(targets, np.take_along_axis(order, middle[None], 0), 0)


def _log(p: Array) -> Array:
    logarithm: Array = np.log(np.clip(p, _TINY, 1))
    return logarithm


def compared(context: Context) -> list[Compared]:
    """For each loss of the model whose arguments were sampled in training."""
    return context.once(_compared)


def _compared(context: Context) -> list[Compared]:
    found, model = [], context.model
    for loss in model.losses if model else ():
        targets, outputs, *factors = (
            {_key(one): one for one in records(context, f"{loss.sample}/{part}")}
            for part in ("targets", "outputs", "weights", "mask")
        )
        pairs = [(targets[key], output) for key, output in outputs.items() if key in targets]
        pairs = [(a, b) for a, b in pairs if len(a.value) == len(b.value)]
        widths = [(a.value.shape[1], b.value.shape[1]) for a, b in pairs]
        if not (pairs := [pair for pair, own in zip(pairs, widths, strict=True) if own == widths[0]]):
            continue
        y, predicted = rows([a for a, _ in pairs]), rows([b for _, b in pairs])
        steps = np.concatenate([np.full(len(a.value), a.step) for a, _ in pairs])
        weights = np.concatenate([_weights(b, factors) for _, b in pairs])
        if (kept := np.isfinite(np.column_stack([y, predicted, weights])).all(axis=1) & (weights > 0)).any():
            first, layer = pairs[0][1], last_layer(context, loss)
            sampled = (one[kept] for one in (y, predicted, weights, steps))
            found.append(Compared(loss, layer, first.name, first.mode, *sampled))
    return found


def _key(record: Record) -> tuple[int, int, int]:
    return record.step, record.replica, record.call


def _weights(outputs: Record, factors: Sequence[Mapping[tuple[int, int, int], Record]]) -> Array:
    """For each of its rows, the product of the sample weight and the mask, where it has those."""
    weights = np.ones(len(outputs.value))
    for factor in filter(None, (one.get(_key(outputs)) for one in factors)):
        if len(factor.value) == len(weights):
            weights *= factor.value[:, 0]
    return weights


def last_layer(context: Context, loss: LossDescription) -> LayerDescription | None:
    """The one whose output the loss judges, with nothing in between."""
    return context.model.by_path.get(loss.layer or "") if context.model else None


def final_error(context: Context) -> float | None:
    """The model's loss at the end of training over that of a constant prediction, by the worst of its losses."""
    return context.once(_final_error)


def _final_error(context: Context) -> float | None:
    errors = [error.relative for one in compared(context) if (error := one.error(one.late))]
    if len(errors) == len(compared(context)) == 1:
        return errors[0] * _later_fall(context, compared(context)[0])
    return max(errors, default=None)


def _later_fall(context: Context, one: Compared) -> float:
    """What is left, in the last tenth of training, of the loss at the late samples. Those lag, since they are few."""
    if (series := context.find(f"{context.prefix}health/loss")) is None or not series.trend.clean.all():
        return 1.0
    trend, steps = series.trend, one.steps[one.late]
    sampled = trend.part((trend["last_step"] >= steps[0]) & (trend["first_step"] <= steps[-1]))
    if not len(sampled):
        return 1.0
    then, now = (
        part.total()["mean"][0] for part in (sampled, trend.part(slice(-max(len(trend) // 10, 5), None)))
    )
    return float(now / then) if 0 < now < then else 1.0


def has_learned(context: Context) -> bool:
    """Whether the model ends so well that it has evidently got over a poor start, or has not had the time to."""
    if (error := final_error(context)) is None:
        return False
    young = (
        context.live and context.steps is not None and context.steps[1] - context.steps[0] < context.patience
    )
    return young or error < LEARNED


def has_failed(context: Context) -> bool:
    """Whether the model is known to end with more than half the loss of a constant prediction."""
    error = final_error(context)
    return error is not None and error > _UNLEARNED and not has_learned(context)


def shortfall(context: Context, one: Compared) -> str | None:
    """A sentence, if the outputs have had time to grow and are still far smaller than large targets."""
    if one.name not in DISTANCES or not has_failed(context) or np.ptp(one.steps) < 5 * context.patience:
        return None
    wanted, given = (np.sqrt(np.square(values).mean()) for values in (one.targets, one.outputs[one.late]))
    if wanted < _FAR * max(given, 1):
        return None
    return f"The targets have a size of {wanted:.3g}, and the outputs have reached only {given:.2g}."


def squashing_source(context: Context, one: Compared) -> LayerDescription | None:
    """The tanh or sigmoid that the last layer gets its input from, which bounds what that can give."""
    layers, layer = context.model.by_path if context.model else {}, one.layer
    for _ in layers:
        layer = layers.get(layer.inputs[0] or "") if layer and layer.inputs else None
        if layer is None or layer.base not in ("Dropout", "Flatten"):
            break
    return layer if layer and layer.activation in ("tanh", "sigmoid") else None
