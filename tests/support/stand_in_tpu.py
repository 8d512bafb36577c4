"""A real `TPUStrategy` whose two cores are CPUs, and a stand-in for the part of TensorFlow that runs its programs."""

import contextlib
import math
import types
from collections import defaultdict
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph
from tensorflow.python.ops import control_flow_util_v2
from tensorflow.python.tpu import tpu, tpu_replication

CORES = [f"/job:localhost/replica:0/task:0/device:CPU:{n}" for n in (1, 2)]


def strategy():
    devices = [types.SimpleNamespace(name=core.replace("CPU", "TPU")) for core in CORES]
    resolver = types.SimpleNamespace(
        get_tpu_system_metadata=lambda: types.SimpleNamespace(
            devices=devices, num_cores=2, num_hosts=1, num_of_cores_per_host=2
        )
    )
    made = tf.distribute.TPUStrategy(resolver)
    made.extended._tpu_devices = np.array([[core] for core in CORES], object)
    made._enable_packed_variable_in_eager_mode = False
    return made


def run_on_cpus(monkeypatch):
    """A step is still traced once, in a TPU's context. XLA then compiles that trace for each core's CPU."""
    monkeypatch.setattr(tpu, "replicate", _replicate)


class _Region(tpu_replication.TPUReplicateContext):
    def AddOp(self, op):
        """Marks no op for the TPU's rewrite."""

    AddInnerOp = AddOp

    def get_replicated_var_handle(self, name, handle_id, variables, *_, **__):
        """The first core's handle stands for all."""
        handles = [getattr(one, "handle", one) for one in variables]
        self._replicated_vars[id(handles[0])] = handles
        return handles[0]

    def on_core(self, core, captured):
        """What a core gets for a tensor that its program captures."""
        origin = captured
        while tf.is_symbolic_tensor(origin):
            origin = next((a for a, b in getattr(origin.graph, "captures", ()) if b is origin), None)
        handles = self._replicated_vars.get(id(origin))
        return captured if handles is None else handles[core]


def _replicate(computation, inputs, **_):
    outer, region = tf.compat.v1.get_default_graph(), _Region("region", len(inputs), tf.no_op())
    body = control_flow_util_v2.CondBranchFuncGraph(
        outer.unique_name("program").replace("/", "_") + str(id(region))
    )
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, inputs[0])
    region.Enter()
    try:
        func_graph.func_graph_from_py_func(
            body.name, computation, None, None, signature=specs, func_graph=body
        )
    finally:
        region.Exit()
    program = atomic_function.from_func_graph(body.name, body, {"_XlaMustCompile": True, "_noinline": True})
    results = []
    for core, own in enumerate(inputs):
        captures = [region.on_core(core, one) for one in body.external_captures]
        with tf.device(CORES[core]):
            results.append(list(program.call_flat(*tf.nest.flatten(own), *captures)))
    return results


@contextlib.contextmanager
def checking_shapes():
    """Holds the calls that run inside it to what the TPU's rewrite needs of the cores' variables.

    Each handle must tell the whole shape of its value, and the cores must agree. Gives a list, which gets the number of
    elements in one core's variables at each call.
    """
    sizes, original = [], atomic_function.AtomicFunction.call_flat

    def call_flat(function, *inputs):
        held = defaultdict(list)
        for handle in inputs if tf.executing_eagerly() else ():
            if handle.dtype == tf.resource and handle.device in CORES:
                shape = tf.raw_ops.VariableShape(input=handle).numpy().tolist()
                assert f"Shape: [{','.join(map(str, shape))}]" in repr(handle)
                held[handle.device] += [shape] if shape else []  # Keras reads its counters on one core
        if held:
            assert sorted(held[CORES[0]]) == sorted(held[CORES[1]])
            sizes.append(sum(map(math.prod, held[CORES[0]])))
        return original(function, *inputs)

    with mock.patch.object(atomic_function.AtomicFunction, "call_flat", call_flat):
        yield sizes
    assert sizes
