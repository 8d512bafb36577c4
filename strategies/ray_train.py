"""Runs a function on Ray Train's workers, and gives each of them the strategy that joins it to the rest."""

from __future__ import annotations

import os
import signal
import socket
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
import ray.cloudpickle
import ray.train
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from capture._strategies.workers import identity

if TYPE_CHECKING:
    import tensorflow as tf

#: How many of Ray Train's waits for nodes, of a minute each, a cluster that may grow is given.
GROWTH_WAITS = 15

_CHANGE_DIRECTORY = "RAY_CHDIR_TO_TRIAL_DIR"
_LEGACY_KERAS = "TF_USE_LEGACY_KERAS"
_MEMORY_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
# Without this, Ray shows all of a node's GPUs to a worker that asked for none.
_HIDE_UNASSIGNED_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}


class WorkerTraceback(Exception):
    """Carries a worker's traceback, as the cause of its exception."""


@dataclass(frozen=True)
class Start:
    """One start of the workers, as one of them sees it."""

    again: bool  # whether an earlier start got as far as `begun`
    begun: Callable[[], None]
    failing: Callable[[BaseException], None]  # reports an error before clean-up, and so before peers fail


@dataclass(frozen=True)
class _Failure:
    rank: int
    error: bytes | None
    traceback: str
    lost_peer: bool  # as TensorFlow fails when a peer has gone


class _Outcomes:
    """Ray Train returns only the chief's result, and shortens tracebacks."""

    def __init__(self) -> None:
        self._start: str | None = None
        self._begun: set[str | None] = set()
        self._results: dict[int, bytes] = {}
        self._failures: list[_Failure] = []

    def arrive(self, start: str | None) -> bool:
        if start != self._start:
            self._start, self._results, self._failures = start, {}, []
        return bool(self._begun - {start})

    def begin(self, start: str | None) -> None:
        self._begun.add(start)

    def finish(self, rank: int, result: bytes) -> None:
        self._results[rank] = result

    def fail(self, failure: _Failure) -> None:
        self._failures.append(failure)

    def results(self) -> list[bytes]:
        return [self._results[rank] for rank in sorted(self._results)]

    def cause(self) -> _Failure | None:
        return min(self._failures, key=lambda failure: failure.lost_peer, default=None)


def shortfall(workers: int, resources: Mapping[str, float]) -> str | None:
    """Why the cluster's present nodes can't hold these workers, if they can't."""
    nodes = [node["Resources"] for node in _nodes()]
    needs = {name: amount for name, amount in resources.items() if amount > 0}
    if not needs:
        return None
    room = sum(min(int(node.get(name, 0) / need + 1e-9) for name, need in needs.items()) for node in nodes)
    if room >= workers:
        return None
    wanted = " and ".join(f"{amount:g} {name}" for name, amount in needs.items())
    offered = " and ".join(f"{sum(node.get(name, 0) for node in nodes):g} {name}" for name in needs)
    return (
        f"The job needs {workers} worker(s) with {wanted} each, but the Ray cluster at "
        f"{ray.get_runtime_context().gcs_address} has {offered} on {len(nodes)} node(s): room for {room}."
    )


def may_grow() -> bool:
    """Whether KubeRay or the cluster launcher made the nodes, and so may make more."""
    return any(node["Labels"].get("ray.io/node-group") for node in _nodes())


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def pickled(work: Callable[[Start], Any]) -> bytes:
    """`work` as `run` takes it. Unpickling it may import Keras, so that waits until a worker is set up."""
    return _dumps(
        work,
        "The function, its arguments or an option can't be sent to the workers",
        "Make models, datasets and open files inside the function, and pass it plain values.",
    )


def _dumps(value: object, problem: str, fix: str) -> bytes:
    try:
        return ray.cloudpickle.dumps(value)  # type: ignore[no-any-return,no-untyped-call]
    except Exception as error:
        raise TypeError(f"{problem} ({error}). {fix}") from error


def run(
    work: bytes,
    *,
    workers: int,
    resources: Mapping[str, float],
    retries: int,
    environment: Mapping[str, str],
) -> list[Any]:
    """The result of `work` on each worker, in rank order. Raises what the first worker to fail raised."""
    from ray.train.tensorflow import TensorflowTrainer

    environment = {**environment, **_HIDE_UNASSIGNED_GPUS, _LEGACY_KERAS: os.environ.get(_LEGACY_KERAS, "0")}
    if _MEMORY_GROWTH in os.environ:
        environment[_MEMORY_GROWTH] = os.environ[_MEMORY_GROWTH]
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    outcomes: Any = ray.remote(_Outcomes).options(num_cpus=0, scheduling_strategy=here).remote()
    trainer = TensorflowTrainer(
        lambda: _work_and_report(work, outcomes, environment),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=resources.get("GPU", 0) > 0, resources_per_worker=dict(resources)
        ),
        run_config=ray.train.RunConfig(
            name=f"capture-{uuid.uuid4().hex[:12]}",
            failure_config=ray.train.FailureConfig(  # type: ignore[call-arg]
                max_failures=retries,
                controller_failure_limit=GROWTH_WAITS if shortfall(workers, resources) else -1,
            ),
            worker_runtime_env={"env_vars": environment},
        ),
    )
    try:
        with _interruptible(), _in_the_working_directory():
            trainer.fit()
        return [ray.cloudpickle.loads(result) for result in ray.get(outcomes.results.remote())]
    except ray.train.TrainingFailedError as stopped:
        failure: _Failure | None = ray.get(outcomes.cause.remote())
        if failure is None:
            raise RuntimeError(
                f"The workers died or could not start. Ray Train says:\n{stopped}"
            ) from stopped
        raise _exception_of(failure, stopped) from WorkerTraceback(
            f"on worker {failure.rank}\n{failure.traceback}"
        )
    finally:
        ray.kill(outcomes)


def require_gpus(assigned: int) -> None:
    """Raises unless TensorFlow finds the GPUs that Ray gave this worker. It would silently use the CPU."""
    import tensorflow as tf

    found = len(tf.config.list_physical_devices("GPU"))
    if found >= assigned:
        return
    if found:
        fix = "Check that `nvidia-smi` on that node lists as many working GPUs as Ray was told of (`--num-gpus`)."
    elif not tf.test.is_built_with_gpu_support():
        fix = 'That node has a TensorFlow built without GPU support. Install "tensorflow[and-cuda]" there.'
    else:
        fix = (
            'Check that `nvidia-smi` works on that node, that "tensorflow[and-cuda]" is installed, and that the '
            "driver's libraries are on LD_LIBRARY_PATH (on GKE, /usr/local/nvidia/lib64)."
        )
    raise RuntimeError(
        f"Ray gave a worker on {socket.gethostname()} {assigned} GPU(s), but TensorFlow finds {found} there "
        f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r}). {fix} "
        f"To train {'on fewer' if found else 'on CPUs'}, pass gpus_per_worker={found}."
    )


def worker_strategy(workers: int) -> tf.distribute.Strategy:
    """The strategy for a worker that Ray Train has set up. Its GPUs are the only ones that it can see."""
    import tensorflow as tf

    if workers == 1 and len(tf.config.get_visible_devices("GPU")) <= 1:
        return tf.distribute.get_strategy()
    _enable_memory_growth()
    return tf.distribute.MultiWorkerMirroredStrategy() if workers > 1 else tf.distribute.MirroredStrategy()


def _enable_memory_growth() -> None:
    """Lets the user's function call `set_memory_growth(gpu, True)`, though a strategy comes before it.

    Making a strategy initializes TensorFlow, which from then on accepts only the setting that it already has.
    The user's modules have been imported by now, and what they chose stands.
    """
    import tensorflow as tf

    if any(
        tf.config.experimental.get_memory_growth(gpu) is not None
        or tf.config.get_logical_device_configuration(gpu)
        for gpu in tf.config.get_visible_devices("GPU")
    ):
        return
    # Hidden GPUs too, since the usual call loops over all physical ones.
    for gpu in tf.config.list_physical_devices("GPU"):
        with suppress(RuntimeError, ValueError):  # a module has run an op, or has split a hidden GPU
            tf.config.experimental.set_memory_growth(gpu, True)


def _work_and_report(work: bytes, outcomes: Any, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)  # Ray Train has just chosen tf-keras, whatever the caller uses
    rank, _, start = identity()

    def failing(error: BaseException) -> None:
        ray.get(outcomes.fail.remote(_describe(rank, error)))

    again = ray.get(outcomes.arrive.remote(start))
    try:
        result = ray.cloudpickle.loads(work)(
            Start(again, lambda: ray.get(outcomes.begin.remote(start)), failing)
        )
        problem = "The function finished, but its result can't be sent back from the worker"
        fix = "Return plain values, such as `model.get_weights()` or `history.history`."
        ray.get(outcomes.finish.remote(rank, _dumps(result, problem, fix)))
    except BaseException as error:
        failing(error)
        # Ray Train pickles what is raised, and not every exception survives that.
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


def _describe(rank: int, error: BaseException) -> _Failure:
    import tensorflow as tf

    try:
        sent = ray.cloudpickle.dumps(error)  # type: ignore[no-untyped-call]
    except Exception:
        sent = None
    lost_peer = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)
    return _Failure(rank, sent, "".join(traceback.format_exception(error)), isinstance(error, lost_peer))


def _exception_of(failure: _Failure, stopped: Exception) -> Exception:
    if failure.lost_peer:
        return RuntimeError(f"Worker {failure.rank} lost its peers. Ray Train says:\n{stopped}")
    try:
        error = ray.cloudpickle.loads(failure.error or b"")
    except Exception:
        error = None
    if isinstance(error, Exception):
        return error
    return RuntimeError(f"Worker {failure.rank} failed with {failure.traceback.strip().splitlines()[-1]}")


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ray Train answers Ctrl-C by exiting with status 0, and keeps its handler after it has finished."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as leaving:
        if leaving.code == 0:
            raise KeyboardInterrupt from None
        raise
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


@contextmanager
def _in_the_working_directory() -> Iterator[None]:
    """Ray Train would move its workers to a scratch folder, where relative paths find nothing."""
    chosen = _CHANGE_DIRECTORY in os.environ
    os.environ.setdefault(_CHANGE_DIRECTORY, "0")
    try:
        yield
    finally:
        if not chosen:
            del os.environ[_CHANGE_DIRECTORY]
