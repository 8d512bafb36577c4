"""Where each `tf.distribute` strategy keeps its replicas. Users reach all of it through `capture`."""

from strategies._current import placement
from strategies._identity import identity

__all__ = ["identity", "placement"]
