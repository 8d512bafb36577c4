"""What `capture` needs to know of `tf.distribute` and Ray Train. It is installed as `capture._strategies`.

`replicas` tells which replica is being traced, `workers` which worker this process is, and `ray_train` starts workers.
"""

from capture._strategies.replicas import placement
from capture._strategies.workers import identity

__all__ = ["identity", "placement"]
