"""The calls from one worker to its writer actor, which is replaced when it dies."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import ray

from capture._transport.ray import actor
from capture._transport.ray.actor import Assignment, Receipt

_PAUSE_SECONDS = 0.1


class Link:
    """Any thread may `ask`. All else is for one thread at a time."""

    def __init__(self, assignment: Assignment, on_reply: Callable[[], None]) -> None:
        self._assignment, self._on_reply = assignment, on_reply
        self._actor = actor.start(assignment)
        self._calls: deque[tuple[Future[Receipt], int | None]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    @property
    def committing(self) -> bool:
        """Whether a call with a ticket is unanswered."""
        return any(ticket is not None for _, ticket in self._calls)

    @property
    def answered(self) -> bool:
        return bool(self._calls) and self._calls[0][0].done()

    def put(self, value: Any) -> Any:
        _require_ray()
        return ray.put(value)

    def call(self, method: str, *arguments: Any, ticket: int | None = None) -> None:
        """Starts a call, whose receipt `receipts` will give with the ticket."""
        reply = self._submit(method, *arguments).future()
        self._calls.append((reply, ticket))
        reply.add_done_callback(lambda _: self._on_reply())

    def receipts(self) -> Iterator[tuple[Receipt, int | None]]:
        """Those that have come, in the order of the calls. Raises what Ray says of a call that failed."""
        while self.answered:
            reply, ticket = self._calls.popleft()
            yield reply.result(), ticket

    def forget(self) -> None:
        """Ignores the answers to all calls so far."""
        self._calls.clear()

    def ask(self, method: str, *arguments: Any, seconds: float) -> Any:
        return ray.get(self._submit(method, *arguments), timeout=max(seconds, 0))

    def insist(self, method: str, *arguments: Any, seconds: float) -> Any:
        """Asks until a writer answers or the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self.ask(method, *arguments, seconds=deadline - time.monotonic())
            except ray.exceptions.RayError as error:
                if time.monotonic() >= deadline:
                    raise
                self.recover(error)

    def recover(self, error: BaseException) -> None:
        """A writer that is only out of reach is kept, since two at once could store a batch twice."""
        self.forget()
        time.sleep(_PAUSE_SECONDS)
        dead = ray.exceptions.ActorDiedError | ray.exceptions.ActorUnschedulableError
        if isinstance(error, dead | ray.exceptions.OutOfMemoryError):
            self.replace()

    def replace(self) -> None:
        _require_ray()
        self.end()
        self._actor = actor.start(self._assignment)

    def end(self) -> None:
        self.forget()
        if ray.is_initialized():
            with contextlib.suppress(Exception):  # if this fails, its lease ends it
                ray.kill(self._actor)

    def _submit(self, method: str, *arguments: Any) -> Any:
        _require_ray()
        return getattr(self._actor, method).remote(*arguments)


class Disconnected(ConnectionError):
    pass


def _require_ray() -> None:
    # Any call would otherwise start a new Ray.
    if not ray.is_initialized():
        raise Disconnected(
            'Ray was shut down inside the session. Close the session first, or pass via="local".'
        )
