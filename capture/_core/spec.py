"""A tap's name and options, checked, and what a session's options make of them.

Every way of recording (`tap`, `watch`, `watch_ops`) ends in a `TapSpec`, which is all that a back end is told.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict, get_args

from capture._core.options import Keep, Options, check, count, flag, one_of
from capture._core.record import Record, TapRole
from capture._core.sampling import Every, SamplingRule, Schedule, as_every

LONGEST_NAME = 1024
HIGHEST_RANK = 16
LARGEST_RECORD = 2 << 30  # bytes
MOST_TAPS = 65536

#: These have no axis of examples.
_OF_VARIABLES = ("weight", "non_trainable", "weight_grad", "update", "slot")
#: From a tensor to a tensor. This package does not know TensorFlow's types.
Transform = Callable[[Any], Any]

_GRADIENT_ROLES: dict[TapRole, TapRole] = {"output": "output_grad", "weight": "weight_grad"}


@dataclass(frozen=True)
class TapSpec:
    """The options of one tap. `None` leaves the choice to the session."""

    name: str
    every: Every | None = None
    keep: Keep | None = None
    dims: tuple[str, ...] | None = None
    grad: bool = False
    callback: Callable[[Record], object] | None = field(default=None, compare=False)  # it may have no hash
    transform: Transform | None = field(default=None, compare=False)
    examples: int | None = None
    histogram: bool | None = None
    allow_nonfinite: bool = False
    role: TapRole = "tap"
    #: For a tap that is not in the user's code, what tells the watch that made it from another.
    watch: tuple[int, ...] | None = None
    #: For a hidden tap, what it holds for `replay=`.
    replay: Hashable | None = None

    @property
    def once_a_step(self) -> bool:
        return self.watch is not None and self.role in ("weight", "non_trainable")

    @property
    def stored_role(self) -> TapRole:
        """A function of a weight is no weight, so the rules for weights must not judge it."""
        if self.transform is None or self.role == "sample":
            return self.role
        return "tap_grad" if self.role.endswith("_grad") else "tap"

    def named(self, name: str) -> TapSpec:
        return dataclasses.replace(self, name=_check_name(name))

    def gradient(self) -> TapSpec:
        """The tap that `grad=True` adds."""
        role = _GRADIENT_ROLES.get(self.role, "tap_grad")
        return dataclasses.replace(self.named(f"{self.name}/grad"), grad=False, callback=None, role=role)

    def check_rank(self, rank: int) -> None:
        if rank > HIGHEST_RANK:
            raise ValueError(
                f"The tap {self.name!r} has {rank} axes, and the limit is {HIGHEST_RANK}. Reshape it."
            )

    def check_dims(self, shape: Sized) -> None:
        """Of the value that is recorded, in a back end's own form."""
        if self.dims is not None and len(self.dims) != len(shape):
            raise ValueError(
                f"The tap {self.name!r} has shape {shape}, but dims={self.dims} names {len(self.dims)} axes. "
                "Name each axis, the batch axis too."
            )

    def check_size(self, nbytes: int) -> None:
        if nbytes > LARGEST_RECORD:
            raise ValueError(
                f"The tap {self.name!r} has {nbytes / 2**30:.1f} GiB in one record, and the limit is 2 GiB. "
                'Tap a slice of it, or pass examples= or keep="stats".'
            )

    def form(self, options: Options) -> CaptureMode:
        """What is kept of this tap in a session. Its own options win over the session's."""
        if self.replay is not None:
            return CaptureMode()
        keep = self.keep or options.keep
        histogram = options.histogram if self.histogram is None else self.histogram
        sampled = keep != "values" and options.values_every is not None
        examples = self.examples or options.examples
        if self.role in _OF_VARIABLES:
            examples = None if self.watch else self.examples
        return CaptureMode(keep, keep == "stats" and histogram, sampled, examples)


@dataclass(frozen=True)
class CaptureMode:
    """What is kept of a tap. This much is fixed in a trace."""

    keep: Keep = "values"
    histogram: bool = False
    sampled: bool = False  # reduced, but values on the steps of `values_every`
    examples: int | None = None

    @property
    def reduced(self) -> bool:
        """Whether statistics or a fingerprint stand for the value."""
        return self.keep != "values"

    def rule(self, every: Every | None) -> SamplingRule:
        """The steps on which the tap has a record of either kind."""
        return SamplingRule(Schedule.EITHER if self.sampled else Schedule.DUE, every)


@dataclass(frozen=True, eq=False)
class CallbackGroup:
    """The taps that share one call of a callback."""

    name: str
    callback: Callable[[Record], object]
    assemble: Callable[[dict[str, Any]], Any]  # from the values by tap name to the shape that the user gave


def parse_spec(name: Any, options: Mapping[str, Any], owner: str = "capture.tap") -> TapSpec:
    return TapSpec(_check_name(name), **check(options, TapOptions, owner))


def _check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f"A tap's name must be a string, not a {type(name).__name__}. The name comes first: "
            'capture.tap("name", value).'
        )
    if not 0 < len(name) <= LONGEST_NAME:
        raise ValueError(
            f"The tap name {name[:40]!r} has {len(name)} characters. Use from 1 to {LONGEST_NAME}."
        )
    try:
        name.encode()
    except UnicodeEncodeError:
        raise ValueError(f"The tap name {name!r} holds a lone surrogate. Use valid Unicode text.") from None
    return str(name)


def _dims(option: str, given: Any) -> tuple[str, ...]:
    dims = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(dim, str) and dim for dim in dims) or len(set(dims)) < len(dims):
        raise ValueError(
            f'`{option}` is {given!r}. Give a different name for each axis, as in ("example", "unit").'
        )
    return dims


def _callback(option: str, given: Any) -> Any:
    if not callable(given):
        raise TypeError(f"`{option}` must be a function that takes a record, not {given!r}.")
    return given


def _transform(option: str, given: Any) -> Any:
    if not callable(given):
        raise TypeError(f"`{option}` must be a function from a tensor to a tensor, not {given!r}.")
    return given


class TapOptions(TypedDict, total=False):
    """The keywords that `capture.watch_ops` shares with `capture.tap`, each with the function that checks it."""

    every: Annotated[Every | None, as_every]
    keep: Annotated[Keep | None, one_of(*get_args(Keep))]
    dims: Annotated[str | Sequence[str] | None, _dims]
    grad: Annotated[bool, flag]
    callback: Annotated[Callable[[Record], object] | None, _callback]
    transform: Annotated[Transform | None, _transform]
    examples: Annotated[int | None, count]
    histogram: Annotated[bool | None, flag]
    allow_nonfinite: Annotated[bool, flag]
