"""Where one replica's records go outside XLA: a queue in the memory of its host.

It outlives a session, empty and with its gates shut, because a function traced in one session records in the next.
`queue_ops` traces the writes to it, and a `QueueReader` is the host's side of it in one session.
"""

from __future__ import annotations

import functools
import itertools
import threading
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._core.sampling import SamplingRule
from capture._runtime.writes import LAYOUTS, WriteLayout
from capture._tf import internals
from capture._tf.internals import Tensor
from capture._tf.variables import HostOp, V1Session, Variable, host_of, outside_traces, unwrap

#: The clock's fields: the steps that the running call has finished, and the runs of graphs whose gradients are tapped.
TICK, TOKENS = range(2)
CLOCK = 2
#: An element's header is the clock, and then the ids of the call and of the layout.
CALL, LAYOUT = CLOCK, CLOCK + 1
HEADER = CLOCK + 2

#: A write takes one place in the queue, and one more for each of these in its tensors.
PLACE_BYTES = 256 << 10
#: With this many places taken, a write waits for the drain.
CAPACITY = 1024
#: In each field of the header, for an element that only takes a place.
FILLER = -1

_COMPONENTS = [tf.int32, tf.variant]  # a header, and the tensors in an optional

_MOST = 256  # elements in one dequeue
#: Queues begin with tokens that are far apart, since a backward pass may use a duplicate of its forward pass's queue.
_first_tokens = itertools.cycle(range(0, 1 << 31, 1 << 21))


class HostQueue:
    """Make one under `outside_traces`, on a CPU."""

    invalidated = False  # unlike a buffer, it survives a step that fails

    def __init__(self, replica: int) -> None:
        self.replica = replica
        self.graph = None if tf.executing_eagerly() else internals.default_graph()
        self.handle = tf.raw_ops.FIFOQueueV2(
            component_types=_COMPONENTS,
            shapes=[[HEADER], []],
            capacity=CAPACITY,
            shared_name=f"capture_{uuid.uuid4().hex}",
        )
        self.device: str = self.handle.device
        self.clock = Variable(tf.int32, (CLOCK,))
        #: The id of the running call.
        self.call = Variable(tf.int32, (1,))
        #: The keys of the prologues whose compiled code has room in the running call.
        self.reserved = Variable(tf.int32, (None,))
        #: For each rule, whether each step of the running call is recorded.
        self.gates: dict[SamplingRule, Variable] = {}
        self.size = HostOp(lambda: tf.raw_ops.QueueSizeV2(handle=self.handle))
        if self.graph is None:
            self.clock.assign(None, np.zeros(CLOCK, np.int32))
            self.call.assign(None, [0])
            self.reserved.allocate(None, [0])
        else:  # a Session can't return optionals, so they wait here to be unwrapped
            self._optionals = internals.new_handle(tf.variant, [None])
            self._dequeue = HostOp(self._dequeue_and_keep, tf.int32)
            self._unwrap: dict[tuple[tf.DType, ...], HostOp] = {}

    @property
    def handles(self) -> list[Tensor]:
        return [
            self.handle,
            self.clock.handle,
            self.call.handle,
            self.reserved.handle,
            *(gate.handle for gate in self.gates.values()),
        ]

    def gate(self, rule: SamplingRule) -> Variable:
        if rule not in self.gates:
            with outside_traces(self.device):
                gate = Variable(tf.bool, (None,))
                if self.graph is None:
                    gate.assign(None, [False])
                self.gates.setdefault(rule, gate)  # threads may trace at the same time
        return self.gates[rule]

    def expect(self, dtypes: tuple[tf.DType, ...]) -> None:
        """Gets ready to unwrap tensors of these dtypes."""
        if self.graph is not None and dtypes not in self._unwrap:
            with outside_traces(self.device):
                self._unwrap[dtypes] = HostOp(functools.partial(self._unwrap_kept, dtypes), tf.int32)

    def dequeue(self, session: V1Session | None, count: int) -> tuple[Array, Sequence[Tensor | int]]:
        """The headers of the oldest elements, and what `unwrap` takes to give their tensors."""
        if session is not None:
            return self._dequeue(session, count), range(count)
        headers, optionals = self._dequeue_many(count)
        with tf.device(self.device):
            return headers.numpy(), tf.raw_ops.Unpack(value=optionals, num=count)

    def unwrap(
        self, session: V1Session | None, element: Tensor | int, dtypes: tuple[tf.DType, ...]
    ) -> list[Array]:
        """The tensors of an element from the latest `dequeue`. Call it with `device` in scope."""
        if session is not None:
            arrays = self._unwrap[dtypes](session, element)
            return [np.asarray(a, dtype.as_numpy_dtype) for a, dtype in zip(arrays, dtypes, strict=True)]
        return list(map(internals.as_array, unwrap(element, dtypes)))

    def duplicate(self, device: str) -> HostQueue:
        with outside_traces(host_of(device)):
            return HostQueue(self.replica)

    def replacements(self, duplicate: HostQueue) -> dict[int, Tensor]:
        """The duplicate's handles, by the `id` of those they replace in a call."""
        pairs = list(zip(self.handles[:4], duplicate.handles, strict=False))
        pairs += [(gate.handle, duplicate.gate(rule).handle) for rule, gate in list(self.gates.items())]
        return {id(ours): theirs for ours, theirs in pairs}

    def _dequeue_many(self, count: Tensor | int) -> list[Tensor]:
        return list(tf.raw_ops.QueueDequeueManyV2(handle=self.handle, n=count, component_types=_COMPONENTS))

    def _dequeue_and_keep(self, count: Tensor) -> Tensor:
        headers, optionals = self._dequeue_many(count)
        with tf.control_dependencies([internals.assign(self._optionals, optionals)]):
            return tf.identity(headers)

    def _unwrap_kept(self, dtypes: tuple[tf.DType, ...], index: Tensor) -> list[Tensor]:
        return unwrap(tf.gather(internals.read(self._optionals, tf.variant), index), dtypes)


@dataclass(frozen=True, eq=False)
class QueueLayout(WriteLayout):
    #: Of the tensors that are sent: those that have elements, then one with the unknown shapes of the others.
    dtypes: tuple[tf.DType, ...]

    @functools.cached_property
    def reduced(self) -> bool:
        return any(part.shape_only for part in self.parts)

    @functools.cached_property
    def sends_shapes(self) -> bool:
        return any(part.shape_only and part.shape_words for part in self.parts)


class Element(NamedTuple):
    call: int
    tick: int
    layout: WriteLayout
    arrays: list[Array]  # as `WriteLayout.reduce` gives them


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

    def fullness(self) -> float:
        """0 if its worker or its v1 Session has gone, which the call that uses it will find out."""
        try:
            return self.size() / CAPACITY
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
            return layout.reduce(arrays)
        sent, shapes = iter(arrays), iter(arrays[-1].reshape(-1).tolist() if layout.sends_shapes else ())
        return layout.reduce(
            [
                part.placeholder(part.read_shape(shapes)) if part.shape_only else next(sent)
                for part in layout.parts
            ]
        )
