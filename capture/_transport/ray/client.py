"""The calls from one worker to its writer actor, which is replaced when it dies."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import ray

from capture._transport.batch_writer import Acknowledgement
from capture._transport.ray import actor
from capture._transport.ray.actor import WriterConfig

_PAUSE_SECONDS = 0.1


class WriterClient:
    """Any thread may `ask`. All else is for one thread at a time."""

    def __init__(self, config: WriterConfig, on_reply: Callable[[], None]) -> None:
        self._config, self._on_reply = config, on_reply
        self._actor = actor.start(config)
        self._calls: deque[tuple[Future[Acknowledgement], int | None]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    @property
    def committing(self) -> bool:
        """Whether a commit that a flush may be waiting for is unanswered."""
        return any(flush is not None for _, flush in self._calls)

    @property
    def answered(self) -> bool:
        return bool(self._calls) and self._calls[0][0].done()

    def put(self, value: object) -> object:
        _require_ray()
        return ray.put(value)

    def call(self, method: str, *arguments: object, flush: int | None = None) -> None:
        """Starts a call, whose answer `answers` will give together with `flush`."""
        reply = self._submit(method, *arguments).future()
        self._calls.append((reply, flush))
        reply.add_done_callback(lambda _: self._on_reply())

    def answers(self) -> Iterator[tuple[Acknowledgement, int | None]]:
        """Those that have come, in the order of the calls. Raises what Ray says of a call that failed."""
        while self.answered:
            reply, flush = self._calls.popleft()
            yield reply.result(), flush

    def forget(self) -> None:
        """Ignores the answers to all calls so far."""
        self._calls.clear()

    def ask(self, method: str, *arguments: object, seconds: float) -> Any:
        return ray.get(self._submit(method, *arguments), timeout=max(seconds, 0))

    def ask_with_retries(self, method: str, *arguments: object, seconds: float) -> Any:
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
        self._actor = actor.start(self._config)

    def end(self) -> None:
        self.forget()
        if ray.is_initialized():
            with contextlib.suppress(Exception):  # if this fails, its lease ends it
                ray.kill(self._actor)

    def _submit(self, method: str, *arguments: object) -> Any:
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
