"""The rule for how a model starts."""

from __future__ import annotations

from collections.abc import Iterator

from capture._analysis._checks.context import Context, Series
from capture._analysis._checks.finding import Finding
from capture._analysis._checks.rule import rule
from capture._analysis._roles import Role

_KERNEL_RMS = (1e-4, 2.0)
_GROWTH, _LARGE = 100.0, 100.0
_SHRINKAGE, _SMALL = 1e-3, 1e-3

_ADVICE = "Use He initialisation before a ReLU and Glorot elsewhere, or add normalisation."


def at_start(context: Context) -> Iterator[Series]:
    """The kernels and outputs that were recorded at step 0."""
    for series in context.series(Role.WEIGHT, Role.ACTIVATION):
        bias = series.role is Role.WEIGHT and series.tap.is_bias
        if series.trend["at"][0] == 0 and series.trend.clean[0] and not bias:
            yield series


@rule(taps=at_start, order=10)
def poor_initialization(context: Context) -> Iterator[Finding]:
    """Looks only at step 0: a run that starts later was restored, not initialised."""
    kernels = [series for series in at_start(context) if series.role is Role.WEIGHT]
    all_zero = all(series.trend["l2_max"][0] == 0 for series in kernels)
    for series in kernels:
        trend, rms = series.trend, series.trend.rms[0]
        # Zeros in some layers are common practice, and the last layer has no symmetry to break.
        if trend["min"][0] == trend["max"][0] and trend["count"][0] > trend["records"][0]:
            if (rms or all_zero) and series is not kernels[-1]:
                message = f"Every element starts at {trend['min'][0]:.3g}, so all its units learn the same."
                yield series.finding(0, message, "Use a random initializer.")
        elif rms and not _KERNEL_RMS[0] <= rms <= _KERNEL_RMS[1]:
            message = f"Its elements start at a size of {rms:.2g}; 0.01 to 1 is usual."
            yield series.finding(0, message, _ADVICE)

    outputs = [
        series for series in at_start(context) if series.role is Role.ACTIVATION and series.trend.rms[0] > 0
    ]
    for series in outputs[1:]:
        first, rms = outputs[0].trend.rms[0], series.trend.rms[0]
        if rms > max(_LARGE, _GROWTH * first) or rms < min(_SMALL, _SHRINKAGE * first):
            message = (
                f"Before any training, activations {'grow' if rms > first else 'shrink'} from a size of "
                f"{first:.2g} at {outputs[0].name!r} to {rms:.2g} here."
            )
            yield series.finding(0, message, _ADVICE)
            return
