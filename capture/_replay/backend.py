"""What replay needs of a back end: to reach a step's variables, to bring its batch to the host, and to run it again.

In a job, the back end describes each function that trains as a `TracedStep`, and tells the `StepKeeper` before it
calls one. It also writes hidden taps, which leave the device as any tap does: the step's batch, its loss, and sums that
show a NaN after it. To replay a step, it gives a `Rerun` of the user's model or function.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from contextlib import AbstractContextManager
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
    trainable: bool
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
    #: The indexes of those that it writes, and of the loss scales.
    written: set[int]
    loss_scales: set[int]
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
    #: For each result, the keys of the dicts around it.
    results: tuple[str, ...]

    def spec(self) -> TapSpec:
        return TapSpec(f"{HIDDEN}sums", watch=(0,), replay=self)


#: The hidden tap of a loss that a step differentiates.
LOSS = TapSpec(f"{HIDDEN}loss", watch=(0,), replay="loss")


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
    #: No example had a part in the op's inputs.
    of_state: bool
    kind: str  # "NaN", "Inf", or the message of the error that the op raised
    #: It is an Inf that no op of the step made, as in a mask, which is to blame only if nothing else is.
    given: bool = False
    variable: int | None = None  # the key of the variable that the op read or wrote
    key: str = ""  # of the input that held the value
    #: The op of the backward pass that first took up this value of the forward pass.
    leak: Location | None = None

    def blame(self) -> tuple[bool, int]:
        """Of several origins, the one for which this is least is the cause."""
        return self.given, self.order


@dataclass
class Origins:
    """Those of the bad values in one step, by what they reached."""

    in_losses: list[Origin] = field(default_factory=list)
    in_gradients: list[Origin] = field(default_factory=list)
    in_results: list[tuple[str, Origin]] = field(default_factory=list)  # each with its key
    #: For the key of each variable, the origin of the bad values that it now holds.
    in_variables: dict[int, Origin] = field(default_factory=dict)
    raised: Origin | None = None
    #: For the `id` of each layer, in the order in which they ran, the largest magnitude that it computed.
    largest: dict[int, tuple[Location, float]] = field(default_factory=dict)


class Measured(NamedTuple):
    loss: float
    gradient_norm: float


class Rerun(Protocol):
    """The user's model or function, ready to run steps. Each step takes one share for each of the job's replicas."""

    variables: Sequence[Variable]
    replicas: int

    def run(self, shares: Sequence[Share], *, eager: bool, recorded: bool) -> Nest:
        """Returns what the step does. Unless it is `recorded`, an open session sees nothing of it."""

    def follow(self, shares: Sequence[Share]) -> Origins:
        """Runs a step op by op, unrecorded, and follows each NaN and Inf in it."""

    def measure(self, shares: Sequence[Share]) -> Measured:
        """Runs a step unrecorded, and compiled if it can be."""

    def layer_of(self, location: Location, variable: int | None) -> str | None:
        """The path of the layer of a location from `follow`. An update is in the layer of its variable."""

    def size(self, share: Share) -> int:
        """How many examples it has."""

    def select(self, shares: Sequence[Share], rows: Sequence[Sequence[int]]) -> list[Share]:
        """A share for each list of rows, which count through all of `shares`. Raises `ValueError` if they don't mix."""

    def learning_rate(self, value: float) -> AbstractContextManager[Container[int]]:
        """In the block, the step's optimizers use this one. It gives the keys of the variables that hold it."""
