"""What a check reports."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One fault in one tap.

    `step` is the first step that shows it, counted in `mode`. `message` gives the evidence,
    and `advice` what to try. `backward` is the backward pass, for a gradient that has several.
    Where one record shows the fault, `replica` and `call` name it, and `rows` are the places along its
    first axis that are at fault.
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
