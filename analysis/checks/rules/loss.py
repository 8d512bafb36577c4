"""Rules for the course of the loss, and what other rules need to know of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from capture._analysis.checks import samples
from capture._analysis.checks.replayed import explained, kept_spike
from capture._analysis.checks.rule import (
    Context,
    Finding,
    Series,
    Suspect,
    UnjudgedError,
    located,
    needs,
    rule,
)
from capture._analysis.checks.rules import BLOCKED, NO_VALIDATION, SETUP
from capture._analysis.read.roles import Role
from capture._analysis.read.trend import Trend

_LEAST_GAIN = 0.02
_STANDARD_ERRORS = 3.0

_RISE = 0.1  # of the best validation loss
_PASSES = 3  # validation passes that must all be that much worse


_CONVERGED = 0.05  # of the first loss
_DIVERGED = 10.0  # times the first loss
_GAP = 2.0  # validation loss over training loss

_NO_GAIN, _MOST_GAIN = 0.03, 0.15  # over a constant prediction: as estimated, and at most
_GAIN = 0.1  # the least over a constant prediction that shows a model to be learning
_SLOW_START = 200  # steps. Adam's usual rate takes 100 to move a weight by its first size
_STILL = 0.01  # the spread of outputs that are constant, over that of the targets

_COURSE = 32  # points, from which the recent course is told
_SPIKE = 5.0  # times the highest that the course has been above its median
_SPIKE_SHARE = 0.25  # of the first loss
_EXPLOSION = 100.0  # a growth that is left to `exploding-gradient`
_SPIKE_GROWTH = 10.0  # over all that came before
_SMALL_BATCH = 8  # examples. Of fewer, one hard example can raise the loss that far


def losses(context: Context) -> Iterator[Series]:
    """That of a health watch stands for those that other watches record of the same model."""
    every = [series for series in context.series() if series.tap.is_loss]
    own = [series for series in every if series.name.startswith(f"{context.prefix}health/loss")]
    return iter(own or every)


def has_converged(context: Context) -> bool:
    """Whether so little of the loss is left that gradients and updates may well have died away."""
    if (error := samples.final_error(context)) is not None:
        return error < _CONVERGED
    return _has_fallen_to(context, _CONVERGED)


def _has_fallen_to(context: Context, share: float) -> bool:
    trends = [series.trend for series in losses(context) if series.trend.clean.all()]
    ends = [(_level(trend.part(slice(0, 3))), _level(trend.part(slice(-5, None)))) for trend in trends]
    return bool(ends) and all(0 <= last < share * first for first, last in ends)


def has_settled(context: Context) -> bool:
    """Whether the loss has stayed as it is through most of training."""
    for series in losses(context):
        trend, quarter = series.trend, max(len(series.trend) // 4, 1)
        before, late = trend.part(slice(-3 * quarter, -2 * quarter)), trend.part(slice(-quarter, None))
        return bool(trend.clean.all() and len(before)) and not _is_above(before, late, _noise(late))
    return False


def has_diverged(context: Context) -> bool:
    """Whether a loss has grown far beyond its first value, and has stayed there or ended in a NaN or Inf."""
    for series in losses(context):
        trend = series.trend
        if trend.clean[0] and (first := abs(trend["mean"][0])):
            end = np.inf if not trend.clean[-1] else _level(trend.part(slice(-3, None)))
            if min(np.nanmax(np.where(trend["infs"] > 0, np.inf, trend["max"])), end) > _DIVERGED * first:
                return True
    return False


def has_improved(context: Context) -> bool:
    """Whether the model clearly beats a constant prediction or, where that is not known, has halved its loss."""
    if (error := samples.final_error(context)) is not None:
        return error < 1 - _GAIN
    return _has_fallen_to(context, 0.5)


def learns_anyway(context: Context) -> str | None:
    """The doubt of a rule of thumb, in a model that shows no harm."""
    error = samples.final_error(context)
    if error is None or samples.has_failed(context) or has_diverged(context):
        return None
    return f"But the model learns: its loss ends at {error:.2g} times that of a constant prediction."


def _may_start_slowly(series: Series) -> str | None:
    steps = int(series.trend["last_step"][-1] - series.trend["first_step"][0]) + 1
    if steps >= _SLOW_START:
        return None
    return f"But after {steps} steps that may be a slow start. Train for {_SLOW_START} or more."


def validation_gap(context: Context) -> str | None:
    """A sentence, if the latest validation loss is far above the training loss."""
    for series, validation in validated_losses(context):
        latest, first = _level(validation.trend.part(slice(-1, None))), _level(series.trend.part(slice(0, 3)))
        train = _around(series.trend, validation.trend["until"][-1])
        if latest > _GAP * train > 0 and latest - train > _RISE * first:
            return f" The validation loss is {latest:.3g}, and the training loss {train:.3g}."
    return None


def _require_own_loss(context: Context) -> None:
    """In a GAN each loss is raised by the training for the other, so neither need fall."""
    model, steps = context.model, context.steps
    others = [one.steps for one in context.contexts if one is not context and one.steps and any(losses(one))]
    in_turns = model and steps and not model.fits and any(a < steps[1] and steps[0] < b for a, b in others)
    if in_turns or f"{context.prefix}health/loss_1" in context.taps:
        raise UnjudgedError(
            "It is trained in turns with another loss, as in a GAN, so its own need not fall."
        )


def validated_losses(context: Context) -> Iterator[tuple[Series, Series]]:
    for series in losses(context):
        if series.mode == "train" and (validation := context.find(series.name, ["eval"])):
            yield series, validation


@rule(
    taps=losses,
    order=120,
    lacking=needs("loss"),
    follows=(*BLOCKED, "vanishing-gradient", "all-zero", "unchanging", "no-signal"),
    whole_run=True,
)
def stalled_loss(context: Context) -> Iterator[Suspect]:
    """A loss that fell and then went flat is left alone: it can't be told from one that converged."""
    context.require_long(losses(context), times=2.5)
    _require_own_loss(context)
    # A model that was good when the run began has nowhere to go.
    if (error := samples.final_error(context)) is not None and not samples.has_failed(context):
        return
    found = []
    for series in losses(context):
        trend = series.trend
        if trend.clean.all() and len(trend) >= 12 and context.is_long(trend, times=2.5):
            late = trend.part(slice(-(len(trend) // 4), None))
            if finding := _relapsed(series, late):
                found.append(Suspect(finding))
            elif finding := _never_fell(series, late):
                found.append(Suspect(finding, doubt=_may_start_slowly(series)))
    if not found and error is not None and error > 1 - _GAIN:
        raise UnjudgedError(
            f"The loss has fallen, but is still {error:.0%} of that of a constant prediction. Train for longer."
        )
    yield from found


@rule(
    taps=samples.compared,
    order=115,
    lacking=needs("targets and outputs of a Keras loss, or of one that subtracts them"),
    names_cause=True,
    follows=(*BLOCKED, "vanishing-gradient", "all-zero", "unchanging"),
    whole_run=True,
)
def no_signal(context: Context) -> Iterator[Suspect]:
    if not (series := next(losses(context), None)):
        raise UnjudgedError(needs("loss"))
    context.require_long([series], times=2.5)
    _require_own_loss(context)
    if not has_settled(context):
        return
    for one in samples.compared(context):
        spread, own = one.targets.std(axis=0).mean(), one.outputs[one.late].std(axis=0).mean()
        if (error := one.error(one.late)) is not None:
            if error.relative < 1 - _NO_GAIN or error.relative - 2 * error.doubt < 1 - _MOST_GAIN:
                continue
            message = (
                f"The loss has settled at {error.own:.3g} on the sampled examples, and a constant prediction gets "
                f"{error.constant:.3g}."
            )
        elif one.name is None and own < _STILL * min(spread, 1):
            message = (
                f"The loss has settled, and the outputs vary by only {own:.2g} from one example to the next."
            )
        else:
            continue
        advice = (
            "Check that each target belongs to its input, as after a shuffle. If so, try to overfit one batch: a "
            "model that can't needs more layers, an activation between them, or another learning rate."
        )
        finding = located(one.finding(message, advice), one.layer, one.loss.line)
        yield Suspect(finding, is_located=True, doubt=_may_start_slowly(series))


@rule(
    taps=lambda context: [
        *losses(context),
        *context.series(Role.WEIGHT_GRADIENT),
        *context.once(kept_spike),
    ],
    order=48,
    lacking=needs("loss or gradients"),
    names_cause=True,
    follows=(*SETUP, "update-ratio"),
)
def loss_spike(context: Context) -> Iterator[Suspect]:
    """One finding, for the first."""
    if stored := context.once(kept_spike):
        yield replace(stored[0], doubt=_passed_off(context, stored[0].finding.step))
        return
    gradients = [one for one in context.series(Role.WEIGHT_GRADIENT) if not one.tap.is_bias]
    context.require_long([*losses(context), *context.series(Role.WEIGHT_GRADIENT)], times=1.5)
    if any(losses(context)):
        _require_own_loss(context)
    found = [one for series in losses(context) for one in _spikes(context, series)]
    found = found or [one for series in gradients for one in _gradient_spikes(context, series, gradients)]
    if found:
        stored = explained(context, spike=True)
        first = min(found, key=lambda finding: finding.step or 0)
        yield replace(stored[0] if stored else Suspect(first), doubt=_passed_off(context, first.step))


def _passed_off(context: Context, step: int | None) -> str | None:
    """The doubt of a spike that was within reach of the batches before it, and that training has made up for."""
    series = next(losses(context), None)
    if series is None or step is None or not series.trend.clean.all() or not has_improved(context):
        return None
    trend = series.trend
    before, after = trend.part(trend["last_step"] < step), trend.part(trend["last_step"] >= step)
    course = before.part(slice(-_COURSE, None))
    if not len(course) or not len(after):
        return None
    small = any(np.sum(one.steps == one.steps[0]) < _SMALL_BATCH for one in samples.compared(context))
    if not small and after["mean_max"].max() > _SPIKE_GROWTH * course["mean_max"].max():
        return None
    if (end := _level(after.part(slice(-_COURSE, None)))) > _level(course):
        return None
    return f"But training has made up for it: the loss ends at {end:.3g}."


_SPIKE_ADVICE = "Look at that step's batch. If it is sound, lower the learning rate or set global_clipnorm."


def _begins_fit(context: Context, trend: Trend, point: int) -> bool:
    """Another call of `fit` may bring other data or another loss."""
    fits = context.model.fits if context.model else ()
    return any(
        trend["first_step"][point] - context.patience < step <= trend["last_step"][point] for step in fits
    )


def _spikes(context: Context, series: Series) -> Iterator[Finding]:
    trend = series.trend.part(series.trend.clean)
    levels, peaks = trend["mean_sum"] / trend["records"], trend["mean_max"]
    for point in (np.flatnonzero(peaks[1:] > peaks[:-1]) + 1).tolist():
        if not context.is_long(trend.part(slice(0, point))) or _begins_fit(context, trend, point):
            continue
        recent = slice(max(point - _COURSE, 0), point)
        usual, highest = float(np.median(levels[recent])), peaks[recent].max()
        limit = usual + max(_SPIKE * (highest - usual), _SPIKE_SHARE * abs(levels[:3].mean()))
        if peaks[point] <= limit:
            continue
        # One hard batch is no fault. It is one if it sets training back, or is unlike any before it.
        after = levels[point + 1 : point + 6]
        if (len(after) and np.median(after) > max(highest, (usual + limit) / 2)) or peaks[
            point
        ] > _SPIKE_GROWTH * np.abs(peaks[:point]).max():
            steps = context.steps_of([(replace(series, trend=trend), point)])[0]
            step = steps["first_step"][np.argmax(steps["mean_max"] > limit)]
            message = f"The loss jumps to {peaks[point]:.3g}. It had been about {usual:.3g}, and at most {highest:.3g}."
            yield series.finding(step, message, _SPIKE_ADVICE)
            return


def _gradient_spikes(context: Context, series: Series, every: list[Series]) -> Iterator[Finding]:
    """Against all gradients, since a small one may well grow as the model learns."""
    trend = series.trend.part(series.trend.clean)
    norms = trend["l2_max"]
    for point in (np.flatnonzero(norms[1:] > _SPIKE_GROWTH * np.maximum.accumulate(norms)[:-1]) + 1).tolist():
        if context.is_long(trend.part(slice(0, point))) and not _begins_fit(context, trend, point):
            highest = max(
                np.nanmax(one.trend["l2_max"][one.trend["until"] < trend["at"][point]], initial=0)
                for one in every
            )
            if 0 < _SPIKE_GROWTH * highest < norms[point] < _EXPLOSION * max(highest, 1):
                steps = context.steps_of([(replace(series, trend=trend), point)])[0]
                message = (
                    f"Its gradient's norm jumps to {norms[point]:.3g}. None had been above {highest:.3g}."
                )
                yield series.finding(steps["first_step"][np.argmax(steps["l2_max"])], message, _SPIKE_ADVICE)
                return


def _never_fell(series: Series, late: Trend) -> Finding | None:
    trend, level = series.trend, _level(late)
    # The fall may be over within three steps, or show only in the mean of thousands.
    starts = [trend.part(slice(0, 3**power)) for power in range(7) if 3**power <= len(trend) // 2]
    if level == 0 or any(_is_above(start, late, _noise(late)) for start in starts):
        return None
    message = (
        f"It has not fallen: {_level(starts[-1]):.4g} at the start and {level:.4g} by step "
        f"{trend['last_step'][-1]:.0f}, with batches varying by {_noise(late):.2g}."
    )
    advice = (
        "Try to overfit one batch. Check the learning rate, that labels line up with inputs, that gradients "
        "reach the weights, and that the loss expects what the last layer gives (logits or probabilities)."
    )
    return series.finding(trend["first_step"][0], message, advice)


def _relapsed(series: Series, late: Trend) -> Finding | None:
    trend, width = series.trend, len(late) // 2
    stretches = [trend.part(slice(at, at + width)) for at in range(0, len(trend) - len(late), width)]
    first, best, level = stretches[0].part(slice(0, 3)), min(stretches, key=_level), _level(late)
    noise = max(_noise(best), _noise(late))
    fell = _is_above(first, best, _noise(best))
    if not (fell and _is_above(late, best, noise) and level > (_level(first) + _level(best)) / 2):
        return None
    message = (
        f"It fell from {_level(first):.4g} to {_level(best):.4g} by here, and is back at {level:.4g} by step "
        f"{trend['last_step'][-1]:.0f}."
    )
    advice = "Training undid its progress. Go back to a checkpoint from before, with a lower learning rate."
    return series.finding(best["last_step"][-1], message, advice)


@rule(
    taps=validated_losses,
    order=130,
    lacking=NO_VALIDATION,
    follows=("eval-skew", "wrong-mode"),
    whole_run=True,
)
def overfitting(context: Context) -> Iterator[Finding]:
    if context.model and context.model.keeps_best:  # so the epochs after the best one do no harm
        return
    if (most := max(np.sum(one.trend["placed"] > 0) for _, one in validated_losses(context))) <= _PASSES:
        raise UnjudgedError(
            f"It needs {_PASSES + 1} validation passes, and has {most}. Train for more epochs."
        )
    for series, validation in validated_losses(context):
        passes = validation.trend.part(validation.trend.clean & (validation.trend["placed"] > 0))
        train = series.trend.part(series.trend.clean)
        if len(passes) <= _PASSES or not len(train):
            continue
        levels = passes["mean"]
        best = int(np.argmin(levels))
        if best >= len(passes) - _PASSES:
            continue
        latest, step = levels[-_PASSES:].min(), passes["at"][best]
        then, now = _around(train, step), _around(train, passes["until"][-1])
        # Against the first loss too: from 0.001 to 0.002 is noise for a loss that began at 1.
        rose = latest - levels[best] > max(_RISE * abs(levels[best]), 0.01 * abs(levels[0]))
        if rose and now < then - _RISE * abs(then) and now < latest:
            message = (
                f"Validation loss was best here, at {levels[best]:.4g}, and has risen to "
                f"{levels[-1]:.4g}, while training loss fell from {then:.4g} to {now:.4g}."
            )
            advice = (
                "Stop early and keep the best weights, or add data, augmentation, dropout or weight decay."
            )
            yield series.finding(step, message, advice)


def _level(trend: Trend) -> float:
    """The mean loss of a batch."""
    return float(trend["mean_sum"].sum() / trend["records"].sum())


def _noise(trend: Trend) -> float:
    """How much that varies from batch to batch."""
    return float(trend.total()["mean_std"][0])


def _is_above(high: Trend, low: Trend, noise: float) -> bool:
    """Whether the first level is above the second by more than chance, and by enough to matter."""
    error = noise * np.sqrt(1 / high["records"].sum() + 1 / low["records"].sum())
    return bool(_level(high) - _level(low) > _LEAST_GAIN * abs(_level(low)) + _STANDARD_ERRORS * error)


def _around(trend: Trend, step: float) -> float:
    """The level of the few points that lead up to a step."""
    end = max(int(np.searchsorted(trend["at"], step, "right")), 1)
    return _level(trend.part(slice(max(end - 5, 0), end)))
