"""The taps and selectors that ought to give records, so that those which gave none can be named.

The back end notes how far each tap got. As the session closes, that tells why it was silent.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from capture._core.options import Options
from capture._core.record import HIDDEN
from capture._core.spec import MOST_TAPS
from capture._runtime.diagnostics import listing


class Progress(enum.IntEnum):
    """How far a tap got."""

    IN_MODEL = 0
    IN_V1_GRAPH = 1
    TRACED = 2
    RAN = 3


_CAUSES = {
    Progress.IN_MODEL: "never ran. Keras skips a branch of a functional model that reaches no output, so use what "
    "the tap returns on the way to an output, and run the model inside the session",
    Progress.IN_V1_GRAPH: "never ran on a recorded step. No Session ran that part of the graph: a v1 graph skips "
    "unused work, so fetch what the tap returns, or something computed from it",
    Progress.TRACED: "never ran. The function was traced but not called inside the session",
    Progress.RAN: "gave no record. It was in a branch or loop that never ran, or `every`, `steps` and `modes` "
    "picked none of its steps",
}
_UNWANTED = "gave no record, because `when` was never true on a recorded step"
_EARLIER_DATASET = (
    "gave no record from a tf.data function that was traced before the session opened. `map` traces at once, and a "
    "dataset can't be traced again, so build it inside the session"
)
_NO_GRADIENT = (
    "gave no record, because no gradient flowed into what the tap returned on a recorded step. Use the returned "
    "value, under a tape. Keras's crossentropy losses bypass a softmax or sigmoid, so tap its input there"
)


class ExpectedTaps:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._stages: dict[str, Progress] = {}
        self._gradients: set[str] = set()
        self._offered: set[str] = set()
        #: The results and variables that `replay=` checks, which `allow_nonfinite` may name too.
        self.checked: set[str] = set()
        #: Taps in `tf.data` functions that were traced with no session open.
        self.in_earlier_datasets: set[str] = set()
        #: Each tells, from the names that were recorded, what else to complain of.
        self.reporters: list[Callable[[set[str]], Iterable[str]]] = []

    def offer(self, name: str) -> None:
        """Notes a name that `include` and `exclude` were asked about."""
        if name not in self._offered and len(self._offered) >= MOST_TAPS:
            raise ValueError(
                f"The tap {name!r} is one more than the {MOST_TAPS:,} that a session allows. Keep step numbers "
                "and the like out of tap names: each record has its own step and call."
            )
        self._offered.add(name)

    def expect(self, name: str, stage: Progress, *, gradient: bool = False) -> None:
        self._stages[name] = max(stage, self._stages.get(name, stage))
        if gradient:
            self._gradients.add(name)

    @property
    def any_offered(self) -> bool:
        return bool(self._offered)

    def knows(self, name: str) -> bool:
        return name in self._stages

    def advance(self, name: str, stage: Progress) -> None:
        if not name.startswith(HIDDEN):
            self._offered.add(name)
        if name in self._stages:
            self.expect(name, stage)

    def silences(self, recorded: set[str], unwanted: set[str]) -> Iterator[str]:
        """One message for each reason why something gave no record."""
        causes = defaultdict(list)
        for name, stage in self._stages.items():
            if name not in recorded and self._options.wants(name):
                no_gradient = name in self._gradients and stage is Progress.RAN
                causes[
                    _UNWANTED if name in unwanted else _NO_GRADIENT if no_gradient else _CAUSES[stage]
                ].append(name)
        if names := list(filter(self._options.wants, self.in_earlier_datasets)):
            causes[_EARLIER_DATASET] = names
            self._offered.update(names)
        for cause, names in causes.items():
            yield f"The tap{'s' * (len(names) > 1)} {listing(names)} {cause}."
        for option in ("include", "exclude", "allow_nonfinite"):
            known = self._offered | self.checked if option == "allow_nonfinite" else self._offered
            for selector in getattr(self._options, option) or ():
                if not any(selector.matches(name, None) for name in known):
                    taps = listing(self._offered) or "none"
                    yield f"{option}={selector.text!r} matched no tap. The taps were: {taps}."
        for report in self.reporters:
            yield from report(recorded)
