"""The variables that queues and buffers are made of, and the ops by which the host uses them between calls.

The host runs those eagerly, or through a v1 Session if they are in a v1 graph. `HostOp` hides the difference.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._tf import internals
from capture._tf.internals import Tensor

_ALIGNMENT = 64  # bytes, which TensorFlow wants of a tensor


class V1Session(Protocol):
    """A v1 Session, for resources that are in a v1 graph."""

    def run(self, fetches: Any, feed_dict: dict[Tensor, Any]) -> Any: ...


class _Value(NamedTuple):
    tensor: Tensor
    unused: Callable[[Tensor], object] | None


#: A variable's snapshot, for `fetch_rows`. In a v1 Session it is a function that reads the variable's first rows.
Held = _Value | Callable[[int], Array]


class HostOp:
    """`build(*arguments)`, run on demand. In a v1 graph it is built now, since the graph may be finalized."""

    def __init__(self, build: Callable[..., Any], *dtypes: tf.DType) -> None:
        self._build = build
        if not tf.executing_eagerly():
            self._feeds = [tf.compat.v1.placeholder(dtype) for dtype in dtypes]
            self._fetches = build(*self._feeds)

    def __call__(self, session: V1Session | None, *arguments: Any) -> Any:
        if session is None:
            return self._build(*arguments)
        return session.run(self._fetches, dict(zip(self._feeds, arguments, strict=True)))


class Variable:
    """A variable with no `tf.Variable`, so that no checkpoint, model, strategy or tape ever sees it."""

    def __init__(self, dtype: tf.DType, shape: tuple[int | None, ...]) -> None:
        self.dtype, self.shape = dtype, shape
        #: The one that traces capture.
        self.handle = internals.new_handle(dtype, shape)
        #: The one that holds its value, which only a `FixedVariable` ever changes.
        self.current = self.handle
        self.assign = HostOp(self._assign, dtype)
        self.read = HostOp(self._read)
        #: Gives it a new shape, and whatever its new memory held. That copies nothing and starts no kernel.
        self.allocate = HostOp(self._allocate, tf.int32)
        self._read_rows = HostOp(lambda rows: _first_rows(self._read(), rows), tf.int32)

    def snapshot(self, session: V1Session | None, unused: Callable[[Tensor], object] | None = None) -> Held:
        """Outside a v1 Session it holds the present value by reference, whatever is assigned later.

        `unused` gets that value once nothing looks at its fetched rows any more.
        """
        if session is not None:
            return functools.partial(self._read_rows, session)
        return _Value(self.read(None), unused)

    def share(self) -> Array:
        """Gives a vector on this process's CPU the memory of a NumPy array, which changes it with no op."""
        (size,) = self.shape
        assert size is not None
        memory = np.zeros(size + _ALIGNMENT, self.dtype.as_numpy_dtype)
        array = memory[-memory.ctypes.data % _ALIGNMENT // memory.itemsize :][:size]
        self.assign(None, tf.experimental.dlpack.from_dlpack(array.__dlpack__()))
        return array

    def traced(self, handle: Tensor) -> Tensor:
        """Its value in the graph being built, which reaches it by `handle`."""
        value = internals.read(handle, self.dtype)
        value.set_shape(self.shape)
        return value

    def _read(self) -> Tensor:
        return internals.read(self.current, self.dtype)

    def _assign(self, value: Tensor | Array | list[int]) -> Any:
        # With no device in scope, an array would become a tensor on the first GPU, and cross back with a wait.
        with tf.device(self.handle.device):
            return internals.assign(self.current, value)

    def _allocate(self, shape: Any) -> Any:
        # A GPU has no `Empty` of these types.
        same_size = {tf.uint16: tf.float16, tf.uint32: tf.float32}.get(self.dtype, self.dtype)
        with tf.device(self.handle.device), internals.without_op_callbacks():
            empty = tf.raw_ops.Empty(shape=shape, dtype=same_size)
            return self._assign(empty if same_size == self.dtype else tf.bitcast(empty, self.dtype))


class FixedVariable(Variable):
    """One whose handle has a full shape, as `TPUStrategy` needs of each handle that it replicates.

    A value of another shape gets a new handle, which a call must pass in place of the captured one. TensorFlow reads
    the shapes from the handles at each call, and keeps a program for each set of them.
    """

    def __init__(self, dtype: tf.DType, shape: tuple[int | None, ...], first: tuple[int, ...]) -> None:
        super().__init__(dtype, shape)
        self.handle = self.current = internals.new_handle(dtype, first)
        self._first = self._present = first

    def _assign(self, value: Tensor | Array | list[int]) -> Any:
        if (shape := tuple(np.shape(value))) != self._present:
            with tf.device(self.handle.device):
                self.current = (
                    self.handle if shape == self._first else internals.new_handle(self.dtype, shape)
                )
            self._present = shape
        return super()._assign(value)


def _first_rows(value: Tensor, rows: Any) -> Tensor:
    return tf.raw_ops.StridedSlice(input=value, begin=[0], end=[rows], strides=[1])


def fetch_rows(wanted: Sequence[tuple[Held, int]]) -> list[Array]:
    """The first rows of each snapshot, on the host. They are of one device, and only this function waits for it."""
    values = [held for held, _ in wanted if isinstance(held, _Value)]
    if not values:
        return [held(rows) for held, rows in wanted if callable(held)]
    device, lengths = values[0].tensor.device, [rows for _, rows in wanted]
    if "TPU" in device:  # which compiles a slice for each length
        lengths = [1 << (rows - 1).bit_length() for rows in lengths]
    with tf.device(device), internals.without_op_callbacks():
        pairs = zip((value.tensor for value in values), lengths, strict=True)
        tensors = [_first_rows(whole, rows) if rows < whole.shape[0] else whole for whole, rows in pairs]
        # Each copy first waits for all that a GPU has been given, and an optional is one copy.
        if internals.is_gpu(device):
            together = wrap(tensors)
            with tf.device(host_of(device)):
                tensors = unwrap(together, [tensor.dtype for tensor in tensors])
    arrays = list(map(internals.as_array, tensors))
    for array, (whole, unused) in zip(arrays, values, strict=True):
        if unused is not None:
            weakref.finalize(array, unused, whole)
    return [array[:rows] for array, (_, rows) in zip(arrays, wanted, strict=True)]


def host_of(device: str) -> str:
    """The CPU of the machine that has this device."""
    return str(tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0).to_string())


def wrap(tensors: Sequence[Tensor]) -> Tensor:
    """In an optional, which holds them by reference."""
    return tf.raw_ops.OptionalFromValue(components=tensors) if tensors else tf.raw_ops.OptionalNone()


def unwrap(optional: Tensor, dtypes: Sequence[tf.DType]) -> list[Tensor]:
    unknown = [None] * len(dtypes)
    return list(tf.raw_ops.OptionalGetValue(optional=optional, output_types=dtypes, output_shapes=unknown))


@contextlib.contextmanager
def outside_traces(device: str | None) -> Iterator[None]:
    """Where resources are made: on `device`, or with `None`, wherever a variable made here would go."""
    with tf.init_scope(), tf.name_scope(f"{internals.OWN_SCOPE}/"), contextlib.ExitStack() as stack:
        if device is not None:
            stack.enter_context(tf.device(None))
            stack.enter_context(tf.device(device or None))
        yield
