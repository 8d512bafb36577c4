"""What replay needs of a back end: to reach a step's variables, to bring its batch to the host, and to run it again.

In a job, the back end describes each function that trains as a `TracedStep`, and tells the `StepKeeper` before it
calls one. It also writes two kinds of hidden tap, which leave the device as any tap does: the step's batch, and sums
that show a NaN after it. To replay a step, it gives a `Rerun` of the user's model or function.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from numpy.typing import ArrayLike

from capture._core.nests import Nest
from capture._core.record import HIDDEN, Array
from capture._core.spec import TapSpec
from capture._store.replay import Share


class Variable(Protocol):
    """A part of a step's state."""

    name: str
    size: int
    #: How the replicas' changes add up.
    aggregation: Literal["sum", "mean", "first"]
    #: Each replica has a value of its own.
    per_replica: bool
    #: By which `Sums`, `Origins` and `StepKeeper.note_writes` name it: one for each replica's copy.
    keys: list[int]

    def read(self) -> list[Array]:
        """A copy on the host of its value, or of each replica's where they may differ."""

    def hold(self) -> Sequence[ArrayLike]:
        """The same with no wait for the device. They keep their values, whatever is assigned later."""

    def write(self, values: Sequence[Array]) -> None:
        """Takes what `read` gave, perhaps for another number of replicas."""


@dataclass(frozen=True, kw_only=True)
class TracedStep:
    """A function that runs training steps."""

    #: The same for the traces of one function.
    identity: Hashable
    variables: Sequence[Variable]
    loss_scales: set[int]  # their indexes
    #: The types of its ops whose results can't be had again.
    unreproducible: list[str]
    compiled: bool  # by XLA


@dataclass(frozen=True)
class BatchTensor:
    """Tells what a hidden tap holds: one tensor of a `Share`."""

    structure: str
    index: int
    count: int


@dataclass(frozen=True)
class Sums:
    """Tells what a hidden tap holds: the sums of these variables after a step, and then 0 or NaN for each result."""

    #: By their keys.
    written: tuple[int, ...]
    used: frozenset[int]

    def spec(self) -> TapSpec:
        return TapSpec(f"{HIDDEN}sums", watch=(0,), replay=self)


def batch_specs(structure: str, count: int) -> list[TapSpec]:
    """The hidden taps of a share. A step that takes no tensor has one all the same, to carry its structure."""
    return [
        TapSpec(f"{HIDDEN}{index}", watch=(0,), replay=BatchTensor(structure, index, count))
        for index in range(max(count, 1))
    ]


class Location(NamedTuple):
    """Where in a step an op runs."""

    phase: Literal["input", "forward", "backward", "update"]
    layers: tuple[object, ...] = ()  # outermost first
    source: tuple[str, int] | None = None


@dataclass(frozen=True)
class Origin:
    """An op that made a NaN or Inf, or that raised."""

    order: int
    op: str
    location: Location
    inputs: Sequence[Array]
    #: Where the op's result is bad, or `None` if that has no axis of examples.
    bad: Array | None
    kind: str  # "NaN", "Inf", or the message of the error that the op raised
    replica: int
    #: It is an Inf that no op of the step made, as in a mask, which is to blame only if nothing else is.
    given: bool = False
    variable: int | None = None  # the key of the variable that the op read or wrote

    def blame(self) -> tuple[bool, int]:
        """Of several origins, the one for which this is least is the cause."""
        return self.given, self.order


@dataclass
class Origins:
    """Those of the bad values in one step, by what they reached."""

    everywhere: list[Origin] = field(default_factory=list)
    in_losses: list[Origin] = field(default_factory=list)
    in_gradients: list[Origin] = field(default_factory=list)
    in_results: list[Origin] = field(default_factory=list)
    #: For the key of each variable, the origin of the bad values that it now holds.
    in_variables: dict[int, Origin] = field(default_factory=dict)
    raised: Origin | None = None


class Rerun(Protocol):
    """The user's model or function, ready to run steps. Each step takes one share for each of the job's replicas."""

    variables: Sequence[Variable]
    replicas: int

    def run(self, shares: Sequence[Share], *, eager: bool, recorded: bool) -> Nest:
        """Returns what the step does. Unless it is `recorded`, an open session sees nothing of it."""

    def follow(self, shares: Sequence[Share]) -> Origins:
        """Runs a step op by op, unrecorded, and follows each NaN and Inf in it."""

    def layer_of(self, origin: Origin, variable: int | None) -> str | None:
        """The path of the layer that an origin from `follow` is in. An update is in the layer of its variable."""

    def examples(self, share: Share) -> tuple[int, list[Array]]:
        """How many it has, and for each ragged or sparse tensor, the example of each of its values."""
