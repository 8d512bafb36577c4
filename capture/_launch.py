"""`capture.launch`: one function on many Ray workers, recorded into one run."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import os
import time
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from capture._core import options as _options
from capture._core.errors import CaptureWarning
from capture._core.sampling import whole
from capture._runtime import backend
from capture._store.layout import read_root
from capture._store.location import in_memory, open_files
from capture._store.rendezvous import already_exists

if TYPE_CHECKING:
    from capture._strategies.ray_train import Start

Result = TypeVar("Result")

_LONGEST_GRACE = 60.0  # seconds


def launch(
    fn: Callable[..., Result],
    path: str | os.PathLike[str],
    *,
    args: Sequence[Any] = (),
    workers: int = 1,
    gpus_per_worker: int = 0,
    resources_per_worker: Mapping[str, float] | None = None,
    retries: int = 0,
    address: str | None = None,
    **options: Unpack[_options.RunOptions],
) -> list[Result]:
    """Runs `fn(strategy, *args)` on each Ray worker, inside one shared run, and returns the results by rank.

    Args:
        fn: Trains. It gets a `MultiWorkerMirroredStrategy` if there are several workers, a `MirroredStrategy`
            for one worker with several GPUs, and else the default strategy. It runs with the caller's Keras.
        path: The run's folder on this machine, or its URL.
        args: Further arguments of `fn`. Like `fn` and its result, they are pickled.
        workers: The number of processes.
        gpus_per_worker: The GPUs that each of them gets. It sees no others, and so none by default. If
            TensorFlow finds fewer, the job fails with a `RuntimeError`. With several workers or GPUs,
            memory growth is on, since the strategy initializes TensorFlow before `fn` could turn it on.
        resources_per_worker: Other Ray resources for each, such as `{"CPU": 8}`. The default is one CPU.
        retries: How often to restart all workers after a failure. Each restart resumes the run.
        address: The Ray cluster's `host:port`. By default, the one that this process is connected to, that
            `RAY_ADDRESS` names or that `ray start` made here; with none of them, a new one on this machine.
        **options: Those of `capture.session`, but for `worker`, `workers` and `job`.

    Returns:
        What `fn` returned on each worker. A worker's exception is raised here, with its traceback as the cause.

    Example:
        >>> def train(strategy):
        ...     strategy.run(lambda: capture.tap("x", tf.ones(2)))
        ...     return strategy.num_replicas_in_sync
        >>> capture.launch(train, "runs/launch")
        [1]
    """
    if backend.name() == "jax":
        raise TypeError(
            "capture.launch runs a tf.distribute strategy, and this process is on the 'jax' back end. Start the "
            "processes yourself, and in each call jax.distributed.initialize and then capture.session."
        )
    if not callable(fn):
        raise TypeError(
            f"launch takes the function first and then the path, but got a {type(fn).__name__} as the function."
        )
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple, not a {type(args).__name__}. For one argument, pass (value,)."
        )
    workers, retries = whole("workers", workers, least=1), whole("retries", retries, least=0)
    gpus = whole("gpus_per_worker", gpus_per_worker, least=0)
    resources = _resources(gpus, resources_per_worker or {})
    if taken := sorted({"worker", "job"} & set(options)):
        raise TypeError(f"launch sets `{taken[0]}` for each worker itself. Leave it out.")
    if path is None or in_memory(path):
        raise TypeError("launch needs a path, so that all workers write one run. Give a folder or a URL.")
    parsed = _options.parse(options)
    # A worker has another working directory.
    settings: dict[str, Any] = {**options, "tensorboard": parsed.tensorboard}
    work = functools.partial(_work, fn, tuple(args), _free_path(path, parsed), workers, gpus, settings)

    from capture._strategies import ray_train
    from capture._transport import ray_cluster, ray_writer

    pickled = ray_train.pickled(work)
    with ray_cluster.connected(address, cpus=math.ceil(workers * resources["CPU"])):
        if shortfall := ray_train.shortfall(workers, resources):
            if not ray_train.may_grow():
                raise ValueError(f"{shortfall} Ask for less, or add nodes first.")
            wait = f"Waiting up to {ray_train.GROWTH_WAITS} minutes for more nodes."
            warnings.warn(f"{shortfall} {wait}", CaptureWarning, stacklevel=2)
        group = uuid.uuid4().hex
        settings = {name: value for name, value in os.environ.items() if name.startswith("CAPTURE_")}
        try:
            return ray_train.run(
                pickled,
                workers=workers,
                resources=resources,
                retries=retries,
                environment={**settings, ray_writer.GROUP: group},
            )
        finally:
            ray_writer.retire(group)


def _work(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    path: str,
    workers: int,
    gpus: int,
    options: dict[str, Any],
    start: Start,
) -> Any:
    from capture._session.session import Session
    from capture._strategies import ray_train

    ray_train.require_gpus(gpus)  # before the session, which may overwrite a run
    # A first start that was refused the path has begun nothing, so no retry appends to someone else's run.
    session = Session(path, **{**options, "if_exists": "resume"} if start.again else options)
    with contextlib.ExitStack() as after_failure:
        with session:
            start.begun()
            if workers > 1:
                # Ray Train kills the other workers once one fails. They are waiting for it in a collective,
                # and meanwhile their timers store their last steps.
                after_failure.callback(
                    time.sleep, min(_options.parse(options).flush_every + 1, _LONGEST_GRACE)
                )
            try:
                result = fn(ray_train.worker_strategy(workers), *args)
            except BaseException as error:
                start.failing(error)
                raise
        after_failure.pop_all()
    return result


def _free_path(path: Any, options: _options.Options) -> str:
    """The path in full, since workers have their own working directory. Only they may reach a bucket."""
    files = open_files(path, options.storage_options)
    if options.if_exists == "error" and not files.remote and not _options.disabled() and read_root(files):
        raise already_exists(files)
    return files.path


def _resources(gpus: int, others: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(others, Mapping) or not all(
        isinstance(name, str) and isinstance(amount, numbers.Real) and 0 <= float(amount) < math.inf
        for name, amount in others.items()
    ):
        raise TypeError(f'resources_per_worker must be like {{"CPU": 8}}, not {others!r}.')
    if "GPU" in others:
        raise ValueError("Ask for GPUs with gpus_per_worker, not in resources_per_worker.")
    if "TPU" in others:
        raise ValueError(
            "launch makes no TPUStrategy. Run one Ray task with resources={'TPU': n}, and open a "
            "capture.session in it, as deploy/train.py does."
        )
    resources = {"CPU": 1.0, **{name: float(amount) for name, amount in others.items()}}
    return {**resources, "GPU": gpus} if gpus else resources
