"""What a check reports."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One fault in one tap. `capture.check` returns these, and a check of your own yields them.

    Args:
        rule: The name of the rule that found it.
        name: The tap.
        step: The first step that shows the fault, counted in `mode`.
        message: The evidence.
        advice: What to try.
        mode: "train", "eval", "predict" or "other".
        backward: The backward pass, for a gradient that has several.
        replica: The replica, where one record shows the fault.
        call: Which of the tap's calls in that step made the record.
        rows: The places along that record's first axis that are at fault.

    Example:
        >>> print(capture.Finding("large-output", "dense/output", 2, "It exceeds 20."))
        large-output: 'dense/output' at step 2: It exceeds 20.
    """

    rule: str
    name: str
    step: int | None
    message: str
    advice: str = ""
    mode: str = "train"
    backward: int = 0
    replica: int | None = None
    call: int | None = None
    rows: tuple[int, ...] = ()

    def __str__(self) -> str:
        mode = "" if self.mode in ("train", "other") else f"{self.mode} "
        when = "" if self.step is None else f" at {mode}step {self.step}"
        backward = f", backward {self.backward}" if self.backward else ""
        return f"{self.rule}: {self.name!r}{when}{backward}: {self.message} {self.advice}".rstrip()
