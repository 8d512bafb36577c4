"""Names for the objects of either Keras, for annotations. Neither is imported unless the user imports it."""

from typing import Any, TypeAlias

Layer: TypeAlias = Any
Model: TypeAlias = Any
Optimizer: TypeAlias = Any
Loss: TypeAlias = Any
#: A `keras.Variable` or a `tf.Variable`.
Variable: TypeAlias = Any
