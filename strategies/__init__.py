"""Where each `tf.distribute` strategy keeps its replicas. It is installed as `capture._strategies`."""

from capture._strategies._current import placement
from capture._strategies._identity import identity

__all__ = ["identity", "placement"]
