"""The host's side of one queue, for as long as a session is open."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._core.sampling import SamplingRule
from capture._tf import internals
from capture._tf.device.host_queue import CALL, LAYOUT, TICK, HostQueue
from capture._tf.device.layout import LAYOUTS, WriteLayout
from capture._tf.device.variables import V1Session
from capture._tf.device.write_queue import QueueLayout
from capture._tf.internals import Tensor

_MOST = 256  # elements in one dequeue
#: Queues begin with tokens that are far apart, since a backward pass may use a twin of its forward pass's queue.
_first_tokens = itertools.cycle(range(0, 1 << 31, 1 << 21))


class Element(NamedTuple):
    call: int
    tick: int
    layout: WriteLayout
    arrays: list[Array]  # one for each of the layout's parts


class QueueReader:
    """Only the thread that holds `busy` makes calls that write to it. Only the drain takes elements from it."""

    def __init__(self, queue: HostQueue, worker: int, session: V1Session | None) -> None:
        self.resource, self.worker = queue, worker
        self.busy = threading.Lock()
        self._session = session
        self._plans: dict[SamplingRule, tuple[bool, ...]] = {}
        self._reserved: tuple[int, ...] | None = None
        #: Taken from the queue, and not yet numbered.
        self.backlog: deque[Element] = deque()
        queue.clock.assign(session, np.array([0, next(_first_tokens)], np.int32))
        queue.call.assign(session, [0])
        # An op just after a step costs as much as all the rest that the host does for it.
        self._call = queue.call.share() if session is None and internals.is_local(queue.device) else None

    def set_gates(self, plans: Mapping[SamplingRule, tuple[bool, ...]]) -> None:
        for rule, plan in plans.items():
            if self._plans.get(rule) != plan:
                self.resource.gate(rule).assign(self._session, np.array(plan))
                self._plans[rule] = plan

    def set_reserved(self, keys: tuple[int, ...]) -> None:
        if keys != self._reserved:
            self.resource.reserved.assign(self._session, np.array(keys, np.int32))
            self._reserved = keys

    def start_call(self, call: int) -> None:
        if self._call is None:
            self.resource.call.assign(self._session, [call])
        else:
            self._call[0] = call

    def take_ticks(self) -> int:
        """The steps that the latest call finished. The next call counts from 0."""
        clock = np.array(self.resource.clock.read(self._session))
        ticks, clock[TICK] = int(clock[TICK]), 0
        self.resource.clock.assign(self._session, clock)
        return ticks

    def size(self) -> int:
        return int(self.resource.size(self._session))

    def size_if_reachable(self) -> int:
        """0 if its worker or its v1 Session has gone, which the call that uses it will find out."""
        try:
            return self.size()
        except (RuntimeError, tf.errors.OpError):
            return 0

    def pull(self) -> int:
        """Moves some of the queue's elements to the backlog. Returns how many places that freed."""
        count = min(self.size(), _MOST)
        if count:
            headers, optionals = self.resource.dequeue(self._session, count)
            with tf.device(self.resource.device):
                for header, optional in zip(headers.tolist(), optionals, strict=True):
                    if (layout := LAYOUTS.get(header[LAYOUT])) is not None:
                        arrays = self._arrays(layout, optional) if isinstance(layout, QueueLayout) else []
                        self.backlog.append(Element(header[CALL], header[TICK], layout, arrays))
        return count

    def release(self) -> None:
        """Shuts the gates, so that the traces that use it record nothing from now on."""
        self.set_gates(dict.fromkeys(self.resource.gates, (False,)))
        while count := self.size():  # of calls that outlast the session, which must not wait for room
            self.resource.dequeue(self._session, count)

    def _arrays(self, layout: QueueLayout, optional: Tensor | int) -> list[Array]:
        arrays = self.resource.unwrap(self._session, optional, layout.dtypes) if layout.dtypes else []
        if not layout.reduced:
            return arrays
        sent, shapes = iter(arrays), iter(arrays[-1].reshape(-1).tolist() if layout.sends_shapes else ())
        return [
            part.placeholder(part.read_shape(shapes)) if part.shape_only else next(sent)
            for part in layout.parts
        ]
