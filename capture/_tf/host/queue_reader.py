"""The host's side of one queue, for as long as a session is open."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from capture._record import Array
from capture._sampling import Rule
from capture._tf.device.host_queue import CALL, CLOCK, TICK, HostQueue
from capture._tf.device.layout import LAYOUTS, WriteLayout
from capture._tf.device.variables import Session
from capture._tf.device.write_queue import QueueLayout
from capture._tf.internals import Tensor

_MOST = 256  # elements in one dequeue


class Element(NamedTuple):
    call: int
    tick: int
    layout: WriteLayout
    arrays: list[Array]  # one for each of the layout's parts


class QueueReader:
    """Only the thread that holds `busy` makes calls that write to it. Only the drain takes elements from it."""

    def __init__(self, queue: HostQueue, worker: int, session: Session | None) -> None:
        self.resource, self.worker = queue, worker
        self.busy = threading.Lock()
        self._session = session
        self._plans: dict[Rule, tuple[bool, ...]] = {}
        #: Taken from the queue, and not yet numbered.
        self.backlog: deque[Element] = deque()
        self.start_call(0)

    def set_gates(self, plans: Mapping[Rule, tuple[bool, ...]]) -> None:
        for rule, plan in plans.items():
            if self._plans.get(rule) != plan:
                self.resource.gate(rule).assign(self._session, np.array(plan))
                self._plans[rule] = plan

    def start_call(self, call: int) -> None:
        clock = np.zeros(CLOCK, np.int32)
        clock[CALL] = call
        self.resource.clock.assign(self._session, clock)

    def ticks(self) -> int:
        """The steps that the latest call finished."""
        return int(np.asarray(self.resource.clock.read(self._session))[TICK])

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
            clocks, ids, optionals = self.resource.dequeue(self._session, count)
            with tf.device(self.resource.device):
                for clock, number, optional in zip(clocks.tolist(), ids.tolist(), optionals, strict=True):
                    if (layout := LAYOUTS.get(number)) is not None:
                        arrays = self._arrays(layout, optional) if isinstance(layout, QueueLayout) else []
                        self.backlog.append(Element(clock[CALL], clock[TICK], layout, arrays))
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
