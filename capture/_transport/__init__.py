"""The ways from a session to a store: a thread of its own process, or a Ray actor.

A session sees only `protocol`. Both ways take records from one `queue`, and hand them to one `batch_writer`.
"""

from __future__ import annotations

import sys

from capture._store.location import in_memory
from capture._transport.protocol import Destination, OnLoss, Transport


def connect(destination: Destination, on_loss: OnLoss) -> Transport:
    """Joins the run, and opens the way to it that `destination.via` asks for."""
    ray = sys.modules.get("ray")
    if in_memory(destination.path):
        if destination.via == "ray" or destination.workers > 1:
            raise ValueError(
                "A run in memory belongs to one process. With Ray or several workers, use a folder or a bucket."
            )
    elif destination.via == "ray" or (destination.via == "auto" and ray is not None and ray.is_initialized()):
        from capture._transport.ray_transport import RayTransport

        return RayTransport(destination, on_loss)
    from capture._transport.local import LocalTransport

    return LocalTransport(destination, on_loss)
