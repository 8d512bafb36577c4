"""Sends a session's records through Ray's object store to a writer actor.

A batch stays in the object store until the writer says that it is durable. If the writer dies, a new one gets
every batch that is not yet durable, and skips those that its predecessor had stored.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray

from capture._core.errors import StoreError
from capture._core.record import Array, Block, Ledger
from capture._transport.batch_writer import Acknowledgement
from capture._transport.protocol import Destination, OnLoss
from capture._transport.queue import NoticeWriter, QueuedTransport
from capture._transport.ray_cluster import connected
from capture._transport.ray_writer import START_SECONDS, WriterConfig, join_run, start_writer

#: Less than this waits for the next commit, since Ray is slow with small messages.
BATCH_BYTES = 4 << 20
#: A backlog goes in batches of this size, so that the writer works on one while the next is copied.
LARGE_BATCH_BYTES = 16 << 20
#: `send` waits while this much is not yet durable.
IN_FLIGHT_BYTES = 128 << 20


class RayTransport(QueuedTransport):
    """A batch takes up the queue's capacity until it is durable. No lock is held across a call to Ray."""

    def __init__(self, destination: Destination, on_loss: OnLoss) -> None:
        self._uncommitted_bytes = 0
        self._heartbeat = 0.0  # when to commit anyway, so that the writer's lease does not run out
        self._ray_error: Exception | None = None  # why the batches must be sent again
        with contextlib.ExitStack() as stack:
            stack.enter_context(connected())
            self._config = config = join_run(destination)
            super().__init__(
                str(config.destination.path), destination, config.attempt, on_loss, IN_FLIGHT_BYTES
            )
            self._client = WriterClient(config, self._wake)
            stack.callback(self._client.end)
            try:
                self._client.ask("commit", 0, {}, seconds=destination.stall_timeout + START_SECONDS)
            except ray.exceptions.RayError as error:
                raise StoreError(
                    f"Ray could not start a writer for {self.path}: {error}\n"
                    'Install the same tf-capture on every node, or pass via="local".'
                ) from error
            self._notice = NoticeWriter(self._store_notice, destination.stall_timeout)
            stack.callback(self._notice.close)
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._run, name="capture-sender", daemon=True)
        self._thread.start()

    def notices(self) -> list[dict[str, Any]]:
        return self._unless_stalled("notices") or []

    def close(self, *, clean: bool) -> None:
        with self._work:
            if self._closing:
                return
            self._closing = True
        with self._resources:
            try:
                flushed, posted = self._flush(), self._notice.flush()
            finally:
                self._end()
                self._thread.join(START_SECONDS)
            # Closing may have to start a new writer, which can take far longer than a short `stall_timeout`.
            seconds = max(self._destination.stall_timeout if flushed else 0, START_SECONDS)
            with contextlib.suppress(ray.exceptions.RayError, Disconnected):  # the run stays incomplete
                if not flushed:  # a new writer can still write down the loss, if only the old one was stuck
                    self._client.replace()
                    self._acknowledge(
                        self._client.ask_with_retries("commit", 0, self.dropped, seconds=seconds)
                    )
                state = "closed" if clean and posted else "failed"
                self._tell_of_overwrite(
                    self._client.ask_with_retries("close", self.dropped, self._ledger, state, seconds=seconds)
                )
            for batch in self._batches:
                batch.payload = None

    def _store_notice(self, notice: Mapping[str, Any]) -> None:
        if not self._unless_stalled("post", notice):
            raise StoreError(f"The Ray writer for {self.path} did not store a notice.")

    def _wake(self) -> None:
        with self._work:
            self._work.notify()

    def _make_room(self, size: int) -> None:
        # Less than half of the capacity is ever left uncommitted, apart from a queue too short to send.
        if size > self._capacity // 2 - BATCH_BYTES:
            self._schedule(0)

    def _stalled(self) -> str:
        said = f" Ray says: {self._ray_error}" if self._ray_error else ""
        return (
            f"The Ray writer for {self.path} has not answered for {self._destination.stall_timeout:g} s. "
            f"Check the store and the cluster, or raise `stall_timeout`.{said}"
        )

    def _unless_stalled(self, method: str, *arguments: object) -> Any:
        """The answer to a call about notices, or `None` from a writer that hangs. One that has died is waited for."""
        deadline = time.monotonic() + self._seconds_until_stall()
        while not self._ended and (left := deadline - time.monotonic()) > 0:
            try:
                return self._client.ask(method, *arguments, seconds=left)
            except Disconnected:
                break
            except ray.exceptions.RayError:
                with self._work:
                    self._schedule(0)  # so that the thread notices
                    self._progress.wait(0.2)
        return None

    def _run(self) -> None:
        while self._wait_for_work():
            try:
                for answer, flush in self._client.answers():
                    self._ray_error = None
                    if answer.failure:
                        self._client.forget()  # the writer refuses every batch that followed
                    self._acknowledge(answer, flush)
                self._send_batches()
            except Exception as error:
                self._send_again(error)

    def _wait_for_work(self) -> bool:
        with self._work:
            if not (self._client.busy or self._ray_error):
                self._waiting_since = None
            while not (self._ended or self._client.answered or self._queued_bytes >= BATCH_BYTES):
                left = (
                    3600.0
                    if self._client.committing
                    else min(self._commit_due, self._heartbeat) - time.monotonic()
                )
                if left <= 0:
                    break
                self._work.wait(min(left, 3600))
            self._waiting_since = self._waiting_since or time.monotonic()
            return not self._ended

    def _send_batches(self) -> None:
        with self._work:
            now, flush, ledger = time.monotonic(), self._flushes_asked, self._ledger
            due = not self._client.committing and now >= min(self._commit_due, self._heartbeat)
            if due:
                self._commit_due, self._heartbeat = math.inf, now + self._config.lease / 4
            # All that is queued now if a commit is due, and else one batch if there is enough for it.
            left = self._queued_bytes if due else int(self._queued_bytes >= BATCH_BYTES)
        while left > 0 and (size := self._send_batch()):
            left -= size
            self._uncommitted_bytes += size
            # Half of what may be in flight is committed while the other half fills.
            if self._uncommitted_bytes >= self._capacity // 2:
                self._commit()
        if due:
            self._commit(flush, ledger)

    def _send_batch(self) -> int:
        """Sends the oldest records as one batch, and returns its size."""
        if not (taken := self._take(LARGE_BATCH_BYTES)):
            return 0
        batch, blocks = taken
        size = batch.nbytes
        try:
            batch.payload = self._client.put(serialize_blocks(blocks))
        except Exception as error:
            self._drop_after(batch.after, f"Ray's object store did not take them: {error}")
        else:
            self._client.call("write", batch.number, batch.after, batch.payload)
        return size

    def _commit(self, flush: int | None = None, ledger: Ledger | None = None) -> None:
        self._uncommitted_bytes = 0
        self._client.call("commit", self._last, self.dropped, ledger, flush=flush)

    def _send_again(self, error: Exception) -> None:
        self._ray_error = error
        try:
            self._client.recover(error)
            for batch in list(self._batches):
                self._client.call("write", batch.number, batch.after, batch.payload)
        except Exception as again:
            self._ray_error = again
        with self._work:
            self._schedule(0)
            if isinstance(self._ray_error, Disconnected):  # no wait would help
                self._waiting_since = time.monotonic() - self._destination.stall_timeout
                self._progress.notify_all()


_PAUSE_SECONDS = 0.1


class WriterClient:
    """The calls from one worker to its writer actor, which is replaced when it dies.

    Any thread may `ask`. All else is for one thread at a time.
    """

    def __init__(self, config: WriterConfig, on_reply: Callable[[], None]) -> None:
        self._config, self._on_reply = config, on_reply
        self._actor = start_writer(config)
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
        self._actor = start_writer(self._config)

    def end(self) -> None:
        self.forget()
        if ray.is_initialized():
            with contextlib.suppress(Exception):  # if this fails, its lease ends it
                ray.kill(self._actor)

    def _submit(self, method: str, *arguments: object) -> Any:
        _require_ray()
        return getattr(self._actor, method).remote(*arguments)


class Disconnected(ConnectionError):
    """Ray was shut down while the session was open."""


def _require_ray() -> None:
    # Any call would otherwise start a new Ray.
    if not ray.is_initialized():
        raise Disconnected(
            'Ray was shut down inside the session. Close the session first, or pass via="local".'
        )


@dataclass(frozen=True)
class _View:
    """Unpickles as an array over `buffer`, which pickle sends once however many views name it."""

    buffer: Array
    like: Array

    def __reduce__(self) -> tuple[Any, ...]:
        offset = self.like.ctypes.data - self.buffer.ctypes.data
        return np.ndarray, (self.like.shape, self.like.dtype, self.buffer, offset, self.like.strides)


def serialize_blocks(blocks: Sequence[Block]) -> list[Block]:
    """Something that unpickles as these blocks, and whose values Ray copies only once.

    Ray puts a contiguous array straight into shared memory, but copies a strided one three times. The drain's blocks
    are strided views of one buffer, so that buffer travels and the writer gets the same views of it.
    """
    values: list[Any] = [block.values for block in blocks]
    sharing: dict[int, list[int]] = defaultdict(list)
    for place, each in enumerate(values):
        if isinstance(each, np.ndarray) and each.size and not each.dtype.hasobject:
            sharing[id(_owner(each))].append(place)
    for places in sharing.values():
        owner = _owner(values[places[0]])
        used = sum(values[place].nbytes for place in places)
        if owner.flags.c_contiguous and owner.nbytes <= 2 * used:
            buffer = owner.reshape(-1).view(np.uint8)
            for place in places:
                values[place] = _View(buffer, values[place])
        else:
            for place in places:
                values[place] = np.ascontiguousarray(values[place])
    return [replace(block, values=each) for block, each in zip(blocks, values, strict=True)]


def _owner(view: Array) -> Array:
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view
