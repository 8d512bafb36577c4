"""Keras 3 and tf-keras, on any back end: `tap`, `watch`, `peek` and `patch`.

`interception` goes around each call of a layer, and `watch`, `peek` and `patch` are its three users. `plan` turns their
arguments into layers and names. `batch`, `optimizers` and `epochs` follow the rest of a training step. Whatever depends
on the framework goes through `_runtime/backend.py`.

Neither Keras is imported unless the user imports it, so their classes have only these names in annotations.
"""

from typing import Any, TypeAlias

#: Wherever a layer is taken, a module of the framework's own is too, such as a `tf.Module`.
Layer: TypeAlias = Any
Model: TypeAlias = Any
Optimizer: TypeAlias = Any
Loss: TypeAlias = Any
#: One of Keras's or of the framework's.
Variable: TypeAlias = Any

#: By Keras's word for it, each mode.
PHASES = {"train": "train", "test": "eval", "predict": "predict"}
