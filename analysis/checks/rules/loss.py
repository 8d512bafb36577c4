"""Rules for the loss."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from capture._analysis.checks.rule import Context, Finding, Series, UnjudgedError, needs, rule
from capture._analysis.checks.rules import BLOCKED, NO_VALIDATION
from capture._analysis.read.trend import Trend

_LEAST_GAIN = 0.02
_STANDARD_ERRORS = 3.0

_RISE = 0.1  # of the best validation loss
_PASSES = 3  # validation passes that must all be that much worse


def losses(context: Context) -> Iterator[Series]:
    return (series for series in context.series() if series.tap.is_loss)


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
def stalled_loss(context: Context) -> Iterator[Finding]:
    """A loss that fell and then went flat is left alone: it can't be told from one that converged."""
    context.require_long(losses(context), times=2.5)
    for series in losses(context):
        trend = series.trend
        if trend.clean.all() and len(trend) >= 12 and context.is_long(trend, times=2.5):
            late = trend.part(slice(-(len(trend) // 4), None))
            if finding := _relapsed(series, late) or _never_fell(series, late):
                yield finding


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
