"""The files of the steps that are kept for replay: arrays in the store's `codec`, and JSON that says what each is.

Each worker stores its own part of a step, past its writer. Reading a step joins the parts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from capture._core import display
from capture._core.errors import StoreError
from capture._core.record import Array
from capture._store import codec, layout, workers
from capture._store.files import Files

#: Why a step was kept, the gravest last. `"skipped"`: a loss scaler has skipped steps until its scale was 1.
Reason = Literal["asked", "spike", "tap", "skipped", "nonfinite", "raised"]
gravity = get_args(Reason).index
#: What a part holds: a training step, a validation step, or the training steps that came after a spike.
Kind = Literal["train", "eval", "later"]


@dataclass(frozen=True)
class Cause:
    """What made a step's first bad value that reached the loss or a variable, or what made a loss spike.

    Args:
        step: The step's number. If an earlier update made a spike, that update's.
        op: The op's type, such as `"SqrtGrad"`. `"Input"` if the batch already held the value, and `None` for a spike.
        phase: `"input"`, `"forward"`, `"backward"` or `"update"`. A spike has the first or the last.
        layer: The layer's path, or `None` outside any layer. For a spike, the first whose values leave their usual
            range.
        source: The `file:line` of your code. For a gradient, that of its forward op. `None` where only Keras's own
            code ran.
        examples: The rows of the global batch that are to blame. Empty if experiments on the batch establish none.
        message: All of that in words, with the op's inputs described.
        ids: Those examples' values of `batch/id`, where that was recorded.
        mode: `"train"`, or `"eval"` for a step of validation.

    Example:
        >>> print(capture.Cause(3, "Log", "forward", None, None, [0], "Step 3: Log made the first NaN."))
        Step 3: Log made the first NaN.
    """

    step: int
    op: str | None
    phase: Literal["input", "forward", "backward", "update"]
    layer: str | None
    source: str | None
    examples: list[int]
    message: str
    ids: list[Any] = field(default_factory=list)
    mode: Literal["train", "eval"] = "train"

    def __str__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        first, *details = self.message.split("\n  ")
        # A line of code follows its file's name and its number.
        lines = (display.code(one) if re.match(r".+:\d+  ", one) else one for one in details)
        return display.panel("bad", display.line(display.bold(first)), *map(display.line, lines))


class VariableState(NamedTuple):
    name: str
    #: How the replicas' changes add up.
    aggregation: Literal["sum", "mean", "first"]
    #: One value, or one for each of a worker's replicas where each has its own.
    values: list[Array]


class Share(NamedTuple):
    """One replica's arguments for one step."""

    structure: str  # as JSON, in the back end's own terms
    tensors: list[Array]


@dataclass
class StepInputs:
    number: int
    shares: list[Share]
    #: By index, the variables that other code changed just before the step, as it does a learning rate.
    assigned: dict[int, list[Array]] = field(default_factory=dict)
    #: The sum of all that the step differentiated by its variables, with no loss scale.
    loss: float | None = None


@dataclass
class KeptStep:
    """An earlier state, and the inputs of each step from there to the kept one."""

    #: The training step. For one of validation, the training step before it.
    number: int
    kind: Kind
    state: list[VariableState]
    steps: list[StepInputs]
    reason: Reason
    #: The types of its ops whose results can't be had again.
    unreproducible: list[str] = field(default_factory=list)
    #: XLA ran it.
    compiled: bool = False
    #: By index, the sum of each variable that the step writes, before and after it. Either may be empty.
    sums_before: dict[int, float] = field(default_factory=dict)
    sums_after: dict[int, float] = field(default_factory=dict)
    #: The keys of its results that are not finite on purpose.
    allowed: list[str] = field(default_factory=list)
    #: Before a spike.
    usual_loss: float = math.nan

    @property
    def nbytes(self) -> int:
        batches = (share.tensors for step in self.steps for share in step.shares)
        assigned = (values for step in self.steps for values in step.assigned.values())
        lists = [*(variable.values for variable in self.state), *batches, *assigned]
        return sum(np.asarray(array).nbytes for arrays in lists for array in arrays)


_FOLDER, _CAUSE = "replay", "replay/cause.json"
#: One worker's part is written last, so it names only arrays that are whole.
_PART = re.compile(
    r"(?P<run>[0-9a-f]+)-(?P<attempt>\d+)-(?P<step>\d+)(?:-(?P<kind>eval|later))?-w(?P<worker>\d+)\.json",
    re.ASCII,
)

Json = dict[str, Any]
#: Whether an attempt's training step is one that a reader shows.
Shows = Callable[[int, int], bool]


def write_step(
    files: Files, kept: KeptStep, attempt: int, worker: int, count: int, answered: Callable[[], None]
) -> str:
    """Stores the part of one of `count` workers, and returns its file's name. Calls `answered` after each array.

    The part's `state` may be empty, if another worker stores that.
    """
    kind = "" if kept.kind == "train" else f"-{kept.kind}"
    name = f"{_run(files)}-{attempt}-{kept.number}{kind}-w{worker}"
    numbers = itertools.count()

    def write(arrays: list[Array]) -> list[Json]:
        described = []
        for array in arrays:
            # A step may be kept again for a graver reason, and the earlier part must stay whole until then.
            path = f"{_FOLDER}/{name}/{kept.reason}-{next(numbers)}"
            described.append(_write_array(files, path, np.asarray(array)))
            answered()
        return described

    part = {
        "workers": count,
        "reason": kept.reason,
        "unreproducible": kept.unreproducible,
        "compiled": kept.compiled,
        "allowed": kept.allowed,
        # Losses and sums are text, since JSON has no NaN.
        "usual_loss": repr(kept.usual_loss),
        "state": [variable._replace(values=write(variable.values))._asdict() for variable in kept.state],  # type: ignore[arg-type]
        "steps": [
            {
                "number": step.number,
                "shares": [
                    {"structure": json.loads(s.structure), "tensors": write(s.tensors)} for s in step.shares
                ],
                "assigned": {index: write(values) for index, values in step.assigned.items()},
                "loss": None if step.loss is None else repr(step.loss),
            }
            for step in kept.steps
        ],
        "sums": [
            {index: repr(total) for index, total in sums.items()}
            for sums in (kept.sums_before, kept.sums_after)
        ],
    }
    files.write(f"{_FOLDER}/{name}.json", json.dumps(part).encode())
    return f"{name}.json"


def kept_steps(
    files: Files, shows: Shows = lambda attempt, step: True, kind: Kind = "train"
) -> dict[int, dict[int, str]]:
    """For each kept step, the files of its workers' parts, from the latest attempt that kept it. Some may be gone."""
    attempts = dict[tuple[int, int], dict[int, str]]()
    for key, match in _parts(files).items():
        if (match["kind"] or "train") == kind:
            attempts.setdefault((int(match["step"]), int(match["attempt"])), {})[int(match["worker"])] = key
    return {step: attempts[step, attempt] for step, attempt in sorted(attempts) if shows(attempt, step)}


def replayable_steps(files: Files, shows: Shows) -> list[int]:
    """Those of which every worker has stored its part, and no file is missing."""
    steps, present = kept_steps(files, shows), set(files.walk(_FOLDER))
    return [
        step
        for step, keys in steps.items()
        if all(_survey(files, key, present) == (len(keys), []) for key in keys.values())
    ]


def reason_of(files: Files, keys: Mapping[int, str]) -> Reason:
    """Why a step was kept, given its parts. One that can't be read is left to `missing_files`."""
    reasons: list[Reason] = ["asked"]
    for key in keys.values():
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            reasons.append(max(reasons[-1], json.loads(files.read(key))["reason"], key=gravity))
    return reasons[-1]


def missing_files(files: Files) -> list[str]:
    """The files of kept steps that were written and are gone, or that can't be read for the others' names."""
    parts, present = _parts(files), set(files.walk(_FOLDER))
    return [name for key in parts for name in _survey(files, key, present)[1]]


def _parts(files: Files) -> dict[str, re.Match[str]]:
    """By key, this run's parts that exist or that a worker has listed. Walk their files only after this."""
    run, names = _run(files), [*workers.kept_parts(files), *files.names(_FOLDER)]
    matches = filter(None, map(_PART.fullmatch, names))
    return {f"{_FOLDER}/{match[0]}": match for match in matches if match["run"] == run}


def _survey(files: Files, key: str, present: set[str]) -> tuple[int, list[str]]:
    """How many parts this one's step has, and which of this one's files are missing."""

    def named(value: object) -> Iterator[str]:
        if isinstance(value, dict) and value.keys() - {"shape"} == {"path", "dtype", "files"}:
            yield from (f"{value['path']}/{name}" for name in value["files"])
        elif isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from named(inner)

    try:
        part = json.loads(files.read(key))
        return part["workers"], [
            name for name in named([part["state"], part["steps"]]) if name not in present
        ]
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        return 0, [key]


def read_step(files: Files, step: int, keys: Mapping[int, str], kind: Kind = "train") -> KeptStep:
    """The parts of all workers as one, from the latest state that any of them stored."""
    with _reading(files, keys) as parts:
        return _joined(files, step, kind, parts)


def step_numbers(files: Files, keys: Mapping[int, str]) -> list[int]:
    """Of the steps that are stored with a kept one, which is the last. No array is read."""
    with _reading(files, keys) as parts:
        return _common_numbers(parts)


def read_batch(files: Files, keys: Mapping[int, str]) -> list[Share]:
    """Each replica's arguments for the kept step with these parts. The state is not read."""
    with _reading(files, keys) as parts:
        return _steps(files, parts, parts[min(parts)], _common_numbers(parts)[-1:])[0].shares


def spike_losses(files: Files, keys: Mapping[int, str]) -> tuple[float, float]:
    """The loss just before a kept spike, and at it. No array is read."""
    with _reading(files, keys) as parts:
        each = [[float(one["loss"] or "nan") for one in part["steps"][-4:]] for part in parts.values()]
        usual = sum(float(part["usual_loss"]) for part in parts.values())
        latest = sum(float(np.median(losses[:-1] or [math.inf])) for losses in each)
        return min(usual, latest), sum(losses[-1] for losses in each)


def read_later_steps(files: Files, keys: Mapping[int, str]) -> list[StepInputs]:
    """Those after the spike with these parts, as far as all workers stored them."""
    later = {worker: key.replace(f"-w{worker}.", f"-later-w{worker}.") for worker, key in keys.items()}
    if not set(later.values()) <= _parts(files).keys():
        return []
    with _reading(files, later) as parts:
        return _steps(files, parts, parts[min(parts)], _common_numbers(parts))


@contextlib.contextmanager
def _reading(files: Files, keys: Mapping[int, str]) -> Iterator[dict[int, Json]]:
    parts = {}
    for worker, key in sorted(keys.items()):
        try:
            parts[worker] = layout.read_json(files, key)
        except FileNotFoundError:
            raise layout.damaged(files, key, "it is missing") from None
    try:
        yield parts
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise layout.damaged(
            files, min(keys.values()), f"it doesn't describe a kept step ({error!r})"
        ) from None


def _common_numbers(parts: dict[int, Json]) -> list[int]:
    return sorted(set.intersection(*({one["number"] for one in part["steps"]} for part in parts.values())))


def write_cause(files: Files, cause: Cause) -> None:
    files.write(_CAUSE, json.dumps(dataclasses.asdict(cause), indent=1).encode())


def read_cause(files: Files) -> Cause | None:
    try:
        return Cause(**layout.read_json(files, _CAUSE))
    except FileNotFoundError:
        return None
    except TypeError as error:
        raise layout.damaged(files, _CAUSE, str(error)) from None


def _joined(files: Files, step: int, kind: Kind, parts: dict[int, Json]) -> KeptStep:
    gravest = max(parts.values(), key=lambda part: gravity(part["reason"]))
    if missing := sorted(set(range(gravest["workers"])) - parts.keys()):
        raise StoreError(
            f"Step {step} of {files.path} can't be replayed, because worker {missing[0]} did not store its share of "
            "the batch. That worker ended before it heard of the step, or it can't reach the run."
        )
    latest = max(
        (part for part in parts.values() if part["state"]), key=lambda part: part["steps"][0]["number"]
    )
    steps = _steps(files, parts, latest, [one["number"] for one in latest["steps"]])
    state = [
        VariableState(one["name"], one["aggregation"], _read_arrays(files, one["values"]))
        for one in latest["state"]
    ]
    before, after = ({int(index): float(total) for index, total in sums.items()} for sums in gravest["sums"])
    how = gravest["reason"], gravest["unreproducible"], gravest["compiled"]
    # Format 2 has neither of these, and no losses.
    usual = sum(float(part.get("usual_loss", "nan")) for part in parts.values())
    return KeptStep(step, kind, state, steps, *how, before, after, gravest.get("allowed", []), usual)


def _steps(files: Files, parts: dict[int, Json], lead: Json, numbers: list[int]) -> list[StepInputs]:
    """Each with the shares of all workers, and with what was assigned on the worker of `lead`."""
    *by_worker, leads = ({one["number"]: one for one in part["steps"]} for part in [*parts.values(), lead])
    steps = []
    for number in numbers:
        each = [own[number] for own in by_worker]
        shares = [
            Share(json.dumps(share["structure"]), _read_arrays(files, share["tensors"]))
            for one in each
            for share in one["shares"]
        ]
        assigned = {
            int(index): _read_arrays(files, values) for index, values in leads[number]["assigned"].items()
        }
        loss = sum(float(one["loss"]) for one in each) if all(one.get("loss") for one in each) else None
        steps.append(StepInputs(number, shares, assigned, loss))
    return steps


def _read_arrays(files: Files, arrays: list[Json]) -> list[Array]:
    return [_read_array(files, array) for array in arrays]


def _run(files: Files) -> str:
    return layout.run_id(layout.require_root(files))[:8]


def _write_array(files: Files, path: str, array: Array) -> Json:
    dtype = "string" if array.dtype == object else array.dtype.name
    elements = np.frombuffer(codec.pack(array, dtype), np.uint8) if dtype == "string" else array
    names = codec.write_array(files, path, elements, path.rpartition("/")[2])
    return {"path": path, "dtype": dtype, "shape": array.shape, "files": names}


def _read_array(files: Files, described: Json) -> Array:
    """Format 2 has two arrays for strings, and no `shape`, since its arrays are not flat."""
    if "lengths" in described:
        return codec.split_strings(*(_read_array(files, described[part]) for part in ("lengths", "bytes")))
    path, dtype = described["path"], described["dtype"]
    if not str(path).startswith(f"{_FOLDER}/") or ".." in path:
        raise ValueError(f"{path!r} lies outside the kept steps")
    if dtype == "string":
        return np.asarray(codec.unpack(codec.read_array(files, path, "uint8").tobytes(), "dense", dtype, ()))
    array = codec.read_array(files, path, dtype)
    return array.reshape(described.get("shape", array.shape))
