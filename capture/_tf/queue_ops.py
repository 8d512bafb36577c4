"""The ops that write a group of taps outside XLA, to a `queue`.

They run on the host and take the tensors as they are, so each is copied from its device once, while the step goes on.
Those on a GPU come through a `gpu_branch`. No op joins or casts them, which leaves nothing for a rewrite to change.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from capture._core.sampling import SamplingRule
from capture._runtime import active
from capture._runtime.writes import WriteGroup, WriteLayout
from capture._tf import gpu_branch, internals, values
from capture._tf.internals import OWN_SCOPE, Graph, Tensor, Value
from capture._tf.payload import Payload, PendingTap, lay_out
from capture._tf.queue import (
    CAPACITY,
    CLOCK,
    FILLER,
    HEADER,
    PLACE_BYTES,
    TICK,
    TOKENS,
    HostQueue,
    QueueLayout,
)
from capture._tf.shapes import shape_vectors
from capture._tf.trace import Target, Trace
from capture._tf.variables import Variable, wrap

#: In one element. The time that TensorFlow takes to optimize an optional grows with the cube of its tensors.
_MOST_TAPS = 32
#: Values that leave a GPU together. The first of them waits for the last, so with few the copies overlap with the step.
_MOST_FROM_GPU = 8
_STRING_BYTES = 64  # a guess, for each element
_V1_VARIABLE_DTYPES = (tf.bool, tf.int32, tf.int64, tf.float16, tf.float32, tf.float64, tf.complex64)

_HELD = "held"


class _Sent(NamedTuple):
    """One element of the queue."""

    payload: Payload
    tensors: list[Tensor]  # those that go into it


def write(
    target: Target, items: Sequence[PendingTap], rule: SamplingRule, reduced: bool
) -> tuple[Tensor, Trace]:
    """Returns a tensor that awaits the write, and what it needs of the host."""
    (queue,) = target.queues
    layouts: list[WriteLayout] = []
    when, runs = items[0].when, _runs(target, items)

    def prepare(run: Sequence[PendingTap]) -> _Sent:
        with tf.device(None):
            payload = lay_out(run, target, reduced=reduced)
        with on_host(target, queue):
            return _Sent(payload, _sent(target, payload))

    sources: list[Callable[[], _Sent]] = [functools.partial(prepare, run) for _, run in runs]
    recorded = None
    if any(gpu for gpu, _ in runs) or (when is not None and target.gpu_of(when)):
        with on_host(target, queue):
            recorded = is_open(queue, [rule])
        when = when if when is None else _when_on_host(target, recorded, when)
        for index, (gpu, _) in enumerate(runs):
            if gpu:
                sources[index] = _from_gpu(gpu, recorded if when is None else when, sources[index])

    def wanted() -> None:
        with tf.control_dependencies([_send(target, [source() for source in sources], layouts)]):
            if items[0].callback_group and target.calls_python:
                run_callbacks()

    def unwanted() -> None:
        if entries := tuple(entry for layout in layouts for entry in layout.group.unwanted.entries):
            _send(target, [_Sent(Payload(WriteGroup(entries), [], ()), [])], layouts)

    effects = wanted if when is None else lambda: _run_if(target, queue, when, wanted, unwanted)
    if recorded is None:
        done = on_recorded_steps(target, queue, [rule], effects)
    else:
        done = gpu_branch.awaitable(target.device, _run_if(target, queue, recorded, effects))
    return done, Trace(queues={queue: {rule}}, layouts={*layouts})


def _runs(target: Target, items: Sequence[PendingTap]) -> list[tuple[str | None, Sequence[PendingTap]]]:
    """The items of each element of the queue, with the GPU that has their values, if one has."""
    gpus = [None if item.value is None else target.gpu_of(values.elements(item.value)) for item in items]
    if items[0].callback_group:
        return [(next(filter(None, gpus), None), items)]
    runs: list[tuple[str | None, Sequence[PendingTap]]] = []
    for gpu, pairs in itertools.groupby(zip(gpus, items, strict=True), lambda pair: pair[0]):
        run = [item for _, item in pairs]
        most = _MOST_FROM_GPU if gpu and not run[0].form.reduced else _MOST_TAPS
        runs += [(gpu, run[n : n + most]) for n in range(0, len(run), most)]
    return runs


def token(target: Target) -> Tensor:
    """Differs for each run of the graph being built."""
    (queue,) = target.queues

    def count() -> Tensor:
        with tf.control_dependencies([advance(queue, TOKENS)]):
            return read_clock(queue)

    with on_host(target, queue):
        if queue.graph is None:
            return count()
        return tf.cond(_are_set_up([queue.clock]), count, lambda: tf.zeros(CLOCK, tf.int32))


def on_recorded_steps(
    target: Target, queue: HostQueue, rules: Collection[SamplingRule], effects: Callable[[], object]
) -> Tensor:
    """Runs `effects` on the steps that the host has opened for any of the rules."""

    def check() -> Tensor:
        return _run_if(target, queue, is_open(queue, rules), effects)

    with on_host(target, queue):
        if queue.graph is None:
            return check()
        return _run_if(target, queue, _are_set_up(map(queue.gate, rules)), check)


def is_open(queue: HostQueue, rules: Iterable[SamplingRule], *, offset: int = 0) -> Tensor:
    """Whether any of the rules records the running step, or the one `offset` after it."""
    step = tf.unstack(read_clock(queue))[TICK]
    step = step + offset if offset else step
    plans = [gate.traced(internals.reachable(gate.handle)) for gate in map(queue.gate, rules)]
    return functools.reduce(
        tf.logical_or, [tf.gather(plan, step % tf.size(plan, tf.int32)) for plan in plans]
    )


def enqueue(queue: HostQueue, layout: WriteLayout, tensors: Sequence[Tensor] = ()) -> tf.Operation:
    call = queue.call.traced(internals.reachable(queue.call.handle))
    components = [tf.concat([read_clock(queue), call, [layout.id]], 0), wrap(tensors)]
    return tf.raw_ops.QueueEnqueueV2(handle=internals.reachable(queue.handle), components=components)


def read_clock(queue: HostQueue) -> Tensor:
    return queue.clock.traced(internals.reachable(queue.clock.handle))


def advance(queue: HostQueue, field: int) -> tf.Operation:
    step = tf.constant([int(index == field) for index in range(CLOCK)])
    return internals.assign_add(internals.reachable(queue.clock.handle), step)


@contextlib.contextmanager
def on_host(target: Target, queue: HostQueue) -> Iterator[None]:
    with tf.device(None), tf.device(target.host(queue)):
        yield


def _run_if(
    target: Target,
    queue: HostQueue,
    condition: Tensor,
    then: Callable[[], object],
    otherwise: Callable[[], object] = lambda: None,
) -> Tensor:
    # Ops with no device go where their `cond` is, and a coordinator's trace can't name the worker's GPU.
    with tf.device(None), tf.device(None if target.dispatched else queue.device):
        return internals.run_if(condition, then, otherwise, lower=True)


def _are_set_up(variables: Iterable[Variable]) -> Tensor:
    """Outside a session nothing initializes a v1 graph's variables."""
    each = [tf.raw_ops.VarIsInitializedOp(resource=internals.reachable(v.handle)) for v in variables]
    return functools.reduce(tf.logical_and, each)


def _send(target: Target, elements: Sequence[_Sent], layouts: list[WriteLayout]) -> tf.Operation:
    """Enqueues each element in turn, and adds its layout to `layouts`."""
    (queue,) = target.queues
    done: list[tf.Operation] = []
    everything = []
    with on_host(target, queue):
        for payload, sent in elements:
            layout = QueueLayout(
                payload.group, payload.parts, tuple(tensor.dtype.base_dtype for tensor in sent)
            )
            if sent:
                queue.expect(layout.dtypes)
            with tf.control_dependencies(done):
                done = [enqueue(queue, layout, sent)]
            layouts.append(layout)
            everything += sent
        with tf.control_dependencies(done):
            return _take_places(queue, everything) or done[0]


def _sent(target: Target, payload: Payload) -> list[Tensor]:
    pairs = list(zip(payload.tensors, payload.parts, strict=True))
    sent = [tensor for tensor, part in pairs if not part.shape_only]
    if target.queues[0].graph is not None:  # a v1 variable is changed in place, whoever else holds its value
        sent = [tf.raw_ops.DeepCopy(x=t) if t.dtype in _V1_VARIABLE_DTYPES else t for t in sent]
    shapes = shape_vectors([tensor for tensor, part in pairs if part.shape_only], target.device_for)
    return [*sent, tf.concat(shapes, 0)] if shapes else sent


def _take_places(queue: HostQueue, tensors: Sequence[Tensor]) -> tf.Operation | None:
    """Makes the queue's capacity a bound on its bytes. Two writes always fit, however large they are."""
    known, unknown = 0, []
    for tensor in tensors:
        each = _STRING_BYTES if tensor.dtype == tf.string else tensor.dtype.size
        if tensor.shape.is_fully_defined():
            known += tensor.shape.num_elements() * each
        else:
            unknown.append((tf.size(tensor, tf.int64), each))
    if not unknown and known < PLACE_BYTES:
        return None
    size = tf.constant(known, tf.int64)
    if unknown:
        sizes, widths = zip(*unknown, strict=True)
        size += tf.reduce_sum(tf.stack(sizes) * tf.constant(widths, tf.int64))
    count = tf.cast(tf.minimum(size // PLACE_BYTES, CAPACITY // 3), tf.int32)
    fillers = [tf.fill([count, HEADER], FILLER), tf.fill([count], tf.raw_ops.OptionalNone())]
    return tf.raw_ops.QueueEnqueueManyV2(handle=internals.reachable(queue.handle), components=fillers)


def _from_gpu(gpu: str, condition: Tensor, prepare: Callable[[], _Sent]) -> Callable[[], _Sent]:
    """Has `prepare` run there if `condition` holds. What it returns gives the result, in a branch on the host."""
    payloads = []

    def compute() -> list[Tensor]:
        payload, tensors = prepare()
        payloads.append(payload)
        return tensors

    fetched = gpu_branch.fetch_if(gpu, condition, compute)
    return lambda: _Sent(payloads[0], fetched())


def _when_on_host(target: Target, recorded: Tensor, when: Tensor) -> Tensor:
    """Whether the step is recorded and `when` holds."""
    gpu = target.gpu_of(when)
    fetched = gpu_branch.fetch_if(gpu, recorded, lambda: [when]) if gpu else lambda: [when]
    with on_host(target, target.queues[0]):
        return internals.lowered_cond(
            recorded, lambda: tf.reshape(fetched()[0], []), lambda: tf.constant(False)
        )


# The three things for which a running graph calls Python, in whichever session is open.


class HostCallbacks(NamedTuple):
    deliver: Callable[[WriteGroup, Sequence[Tensor]], None]
    drain: Callable[[], None]
    make_room: Callable[[int, Tensor, Tensor, Sequence[Tensor]], None]


def hand_over(lay_out: Callable[..., Payload], inputs: list[Value]) -> Tensor:
    """Gives the session `lay_out(*inputs)` from `tf.data`, whose threads run ahead of the steps."""
    return _in_python(lambda host, *values: host.deliver(*lay_out(*values)[:2]), inputs)


def run_callbacks() -> Tensor:
    """Stops the step until the callbacks of all that it has written have run."""
    return _in_python(lambda host: host.drain(), [])


def make_room(number: int, call: Tensor, key: Tensor, tensors: list[Tensor]) -> Tensor:
    """For a prologue. The first two of `tensors` only order it."""
    return _in_python(
        lambda host, call, key, *rest: host.make_room(number, call, key, rest[2:]), [call, key, *tensors]
    )


def _in_python(act: Callable[..., None], inputs: list[Tensor]) -> Tensor:
    def call(*tensors: Tensor) -> bool:
        if (host := active.get(HostCallbacks)) is not None:
            act(host, *tensors)
        return True

    with tf.name_scope(OWN_SCOPE):
        return tf.py_function(call, inputs, tf.bool)


# A queued tensor must not change the order in which an `AddN` adds.
#
# Its kernel begins with the first input whose memory nothing else holds. Rounding doesn't tell the first two apart,
# but if both are held it begins with a later one. A tap holds its value, and on a step that is not recorded lets go
# of it at a moment that differs from run to run. So such an `AddN` has all its inputs held, and then adds them in
# their order.


def note_held(tapped: Iterable[Value]) -> None:
    held = internals.notes(internals.default_graph()).setdefault(_HELD, set())
    held.update(internals.before_identities(value).name for value in tapped if tf.is_symbolic_tensor(value))


def keep_order_of_sums(graph: Graph) -> None:
    """At the end of the trace of `graph`, which is the default graph."""
    held = internals.notes(graph).pop(_HELD, None)
    for op in graph.get_operations() if held and graph.building_function else ():
        if op.type == "AddN" and len(op.inputs) > 2 and op.outputs[0].dtype != tf.variant:
            # Any two may come first, since Grappler sorts the inputs by name.
            terms = list(map(internals.before_identities, op.inputs))
            tapped = sum(term.name in held for term in terms)
            shared = sum(term.name not in held and len(list(_users(term))) > 1 for term in terms)
            if tapped and tapped + shared > 1:
                _hold_inputs(op)


def _hold_inputs(op: tf.Operation) -> None:
    with internals.own_ops(), tf.device(op.device), tf.control_dependencies([tf.identity(op.outputs[0])]):
        internals.always_run(tf.identity_n(list(op.inputs))[0].op)


def _users(tensor: Tensor) -> Iterator[tf.Operation]:
    for op in tensor.consumers():
        if op.type not in internals.IDENTITIES:
            yield op
            continue
        for given, output in zip(op.inputs, op.outputs, strict=True):
            if given is tensor:
                yield from _users(output)
