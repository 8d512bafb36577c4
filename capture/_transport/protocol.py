"""How a session hands its records to a store."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from capture._core.record import Block, Ledger
from capture._store.location import Destination as Destination

#: Told, from any thread, how many records of each tap a transport gave up on, and the cause and the fix.
#: The transport has already counted them. It never raises. With no counts, the cause is a whole message about a
#: loss of another kind.
OnLoss = Callable[[Mapping[str, int], str], None]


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
        """For each mode and `tap_counter` of earlier attempts, the first step after theirs. Empty for a new run."""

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

    def account(self, ledger: Ledger) -> None:
        """Has the ledger stored, once all that was sent before it is stored or counted as lost."""

    def flush(self) -> None:
        """Returns once all that was sent is readable and survives this process, or is counted as lost."""

    def post(self, notice: Mapping[str, Any]) -> None:
        """Leaves a small JSON notice for the other workers and later attempts. It replaces this worker's last.

        It never waits. The notice is stored at once in the background, and `flush` and `close` wait for that.
        """

    def notices(self) -> list[dict[str, Any]]:
        """The notices that the other workers of this attempt have posted. Reads the store each time."""

    def close(self, *, clean: bool) -> None:
        """Flushes, seals and ends all threads. `clean` is false when an exception ended the session."""
