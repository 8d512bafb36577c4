"""Which worker of which job this process is. Nothing here imports TensorFlow or Ray."""

from __future__ import annotations

import json
import os
import sys
from typing import NamedTuple


class Identity(NamedTuple):
    worker: int  # 0 is the chief
    workers: int
    job: str | None  # the same on all workers of one start of a job, and new at each start


_ALONE = Identity(0, 1, None)


def identity() -> Identity:
    """This process's place in its job, from Ray Train or else from `TF_CONFIG`."""
    return _from_ray_train() or _from_tf_config(os.environ.get("TF_CONFIG", ""))


def _from_ray_train() -> Identity | None:
    train = sys.modules.get("ray.train")
    if train is None:
        return None
    try:
        context = train.get_context()
        worker, workers = context.get_world_rank(), context.get_world_size()
    except RuntimeError:  # imported, but this is not one of its workers
        return None
    if worker is None or workers is None:  # the older Ray Train says so this way
        return None
    # Ray Train makes a new placement group each time that it starts its workers.
    ray = sys.modules["ray"]
    group = ray.get_runtime_context().get_placement_group_id() if ray.is_initialized() else None
    return Identity(worker, workers, group and f"ray-{group}")


def _from_tf_config(text: str) -> Identity:
    try:
        config = json.loads(text.strip() or "{}")
        sizes = {role: len(addresses) for role, addresses in config.get("cluster", {}).items()}
        task = config.get("task", {})
        role, index = task.get("type"), int(task.get("index", 0))
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"TF_CONFIG can't be understood ({error}): {text!r}. It should be JSON such as "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None

    if sizes.get("ps"):
        if role in ("worker", "ps"):
            raise ValueError(
                f"TF_CONFIG makes this process {role} {index} of a parameter server cluster, where the "
                "coordinator records for every task. Open the session on the coordinator only."
            )
        return _ALONE
    chiefs = sizes.get("chief", 0)
    workers = chiefs + sizes.get("worker", 0)
    if workers <= 1 or role == "evaluator":  # an evaluator takes no part in the training steps
        return _ALONE
    if role not in ("chief", "worker") or not 0 <= index < sizes.get(role, 0):
        raise ValueError(
            f"TF_CONFIG has {workers} workers, and its task {task} is none of them. "
            'Give it a "type" of "chief" or "worker", and an "index" into that list of addresses.'
        )
    # The addresses stay the same when such a job restarts, so they can't name one start of it.
    return Identity(index + (chiefs if role == "worker" else 0), workers, None)
