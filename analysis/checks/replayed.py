"""What the rules learn from the steps that `replay=` kept, and from the cause that `capture run` found in one."""

from __future__ import annotations

from typing import Literal

from capture._analysis.checks.rule import Context, Finding, Suspect
from capture._store.replay import Cause, kept_steps, reason_of, spike_losses, step_numbers


def kept_fault(context: Context) -> tuple[Literal["train", "eval"], int] | None:
    """The first step that was kept for a NaN or Inf, in training or else in validation. It needs no tap."""
    catalog = context.history.run._catalog
    attempt = context.history.where.get("attempt")
    shows = catalog.shows if attempt is None else lambda its, _: its == attempt
    for mode in ("train", "eval"):
        for step, keys in kept_steps(catalog.files, shows, mode).items():
            if reason_of(catalog.files, keys) in ("nonfinite", "skipped") and _owns(context, step):
                return mode, step if mode == "train" else step_numbers(catalog.files, {0: keys[min(keys)]})[
                    -1
                ]
    return None


def kept_spike(context: Context) -> list[Suspect]:
    """The first kept spike that doubled the loss, with its cause if that was stored. Less may be one hard batch."""
    catalog = context.history.run._catalog
    earlier = False  # the stored cause is that of the first
    for step, keys in kept_steps(catalog.files, catalog.shows).items():
        if reason_of(catalog.files, keys) == "spike" and _owns(context, step):
            before, loss = spike_losses(catalog.files, keys)
            if loss - before > abs(before):
                message = f"The loss jumps from about {before:.3g} to {loss:.3g}, and the step was kept."
                call = f"capture.explain(run, {_target(context)}, {step})"
                advice = f"To find the examples or the update at fault, call {call}."
                stored = [] if earlier else explained(context, spike=True)
                return stored or [Suspect(Finding("", "loss", step, message, advice))]
            earlier = True
    return []


def explained(context: Context, *, spike: bool) -> list[Suspect]:
    """The stored cause, if it is this model's, and is that of a spike or else of a NaN."""
    found = context.history.run.cause
    if found is None or (found.op is None) != spike:
        return []
    if not (_owns(context, found.step) if found.mode == "train" else context.once(kept_fault)):
        return []
    first, *details = found.message.partition(": ")[2].split("\n  ")
    code = details.pop(0).partition("  ")[2] if found.source and details else None
    finding = Finding(
        "",
        found.layer or found.op or "loss",
        found.step,
        " ".join([first, *(f"{one.rstrip('.')}." for one in details)]),
        _advice(found, _target(context)),
        mode=found.mode,
        layer=found.layer,
        source=found.source,
        code=code,
    )
    return [Suspect(finding, is_located=True)]


def _target(context: Context) -> str:
    """Replay takes the model of a `fit`, and the function of a hand-written loop."""
    return "train_step" if context.model and not context.model.fits else "model"


def _advice(found: Cause, target: str) -> str:
    if found.op is not None:
        return "Call capture.replay to run the step eagerly, with a breakpoint there."
    if found.phase == "update":
        call = f"capture.what_if(run, {target}, {found.step}, learning_rate=...)"
        return f"Lower the learning rate there. {call} tries one."
    return f"Repair that data, or leave it out. capture.what_if(run, {target}, skip=True) tries it without that batch."


def _owns(context: Context, step: int) -> bool:
    """Whether a training step of the run is one of this model's. One that is nobody's goes to the first."""
    owners = [one for one in context.contexts if one.steps and one.steps[0] <= step <= one.steps[1]]
    return [*owners, *context.contexts][0] is context
