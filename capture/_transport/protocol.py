"""How a session hands its records to a store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from capture._core.record import Block

#: Told, from any thread, how many records of each tap a transport gave up on, and the cause and the fix.
#: The transport has already counted them. It never raises. There are none when a job learns only as it
#: closes that its run was overwritten.
OnLoss = Callable[[Mapping[str, int], str], None]

_BLOCK_BYTES = 1024  # what Python's objects for one block take


@dataclass(frozen=True)
class Destination:
    """Where one process's records go. Every field but `path` has been checked."""

    path: Any  # as the user gave it: a str, a path-like, a URL, or None for a new folder under captures/
    via: Literal["auto", "local", "ray"] = "auto"
    if_exists: Literal["error", "resume", "overwrite"] = "error"
    flush_every: float = 5.0
    stall_timeout: float = 300.0
    compression: Literal["zstd", "lz4"] | None = None
    storage_options: Mapping[str, Any] | None = None  # may hold secrets: never stored
    worker: int = 0  # 0 is the chief
    workers: int = 1
    job: str | None = None  # the same on all workers of one start of a job, where the launcher can tell
    description: Mapping[str, Any] | None = None  # the session's options as JSON, stored with the run


class Transport(Protocol):
    """An open way to a run. Its methods may be called from several threads, and none waits for ever."""

    @property
    def path(self) -> str:
        """The run's absolute path or URL."""

    @property
    def attempt(self) -> int:
        """Which start of the job this is, from 0."""

    @property
    def next_steps(self) -> dict[str, int]:
        """For each mode that earlier attempts recorded, the first step after theirs. Empty for a new run."""

    @property
    def earlier_notice(self) -> dict[str, Any]:
        """The last notice that the chief posted in an earlier attempt. Empty for a new run."""

    @property
    def dropped(self) -> dict[str, int]:
        """All records lost so far, by tap name."""

    def send(self, blocks: Sequence[Block]) -> None:
        """Takes the blocks, which are readable within half of `flush_every`; the drain has the other half.

        Waits while too much is in flight, up to `stall_timeout`. A store's failure goes to `OnLoss`.
        """

    def lose(self, counts: Mapping[str, int]) -> None:
        """Counts records that were lost before they got here."""

    def flush(self) -> None:
        """Returns once all that was sent is readable and survives this process, or is counted as lost."""

    def post(self, notice: Mapping[str, Any]) -> None:
        """Leaves a small JSON notice for the other workers of this attempt. It replaces this worker's last."""

    def notices(self) -> list[dict[str, Any]]:
        """The notices that the other workers of this attempt have posted. Reads the store each time."""

    def close(self, *, clean: bool) -> None:
        """Flushes, seals and ends all threads. `clean` is false when an exception ended the session."""


def weight(blocks: Iterable[Block]) -> int:
    """The memory that blocks take while they wait to be written."""
    return sum(block.nbytes + _BLOCK_BYTES for block in blocks)


def count_records(blocks: Iterable[Block]) -> Counter[str]:
    """How many records the blocks hold, for each tap that has any."""
    counts: Counter[str] = Counter()
    for block in blocks:
        counts[block.name] += len(block)
    return +counts
