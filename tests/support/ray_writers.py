"""Made-up records for the Ray transport, and ways to reach into its real writer processes."""

from __future__ import annotations

import os
import time

import numpy as np
import ray
from synthetic import block

import capture
from capture._transport import ray_writer


def value(step, attempt=0, size=256):
    """What is true of a step, so that any stored record can be checked alone."""
    return np.arange(size, dtype="float32") + np.float32(7 * step + 0.25 * attempt)


def steps(start, stop, *, attempt=0, size=256, **columns):
    numbers = np.arange(start, stop)
    values = np.stack([value(step, attempt, size) for step in numbers])
    return [block("a", values, step=numbers, seq=2 * numbers, **columns)]


def stored_steps(path, **arguments):
    """The steps of a run in order, with repeats, once every value has been checked."""
    run = capture.open(path, attempt="all", **arguments)
    records = list(run.records("a")) if run.taps else []
    for record in records:
        np.testing.assert_array_equal(record.value, value(record.step, record.attempt, record.value.size))
    return sorted(record.step for record in records)


def writer_names():
    named = ray.util.list_named_actors(all_namespaces=True)
    return sorted(actor["name"] for actor in named if actor["namespace"] == ray_writer.NAMESPACE)


def in_writer(action, name=None):
    """Runs `action(writer)` in the only writer's process, or in the named one's."""
    (name,) = [name] if name else writer_names()
    return ray.get(ray.get_actor(name, ray_writer.NAMESPACE).__ray_call__.remote(action), timeout=120)


def writer_pid(name=None):
    return in_writer(lambda _: os.getpid(), name)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result
