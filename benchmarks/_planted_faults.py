"""Plants one fault in a healthy program, as it compiles a model, so that the script stays unedited.

The faults are mutations from DeepCrime (dlfaults/deepcrime), and UMLAUT's unscaled pixels (BerkeleyHCI/umlaut). Public
faults are mostly in the last layer. These cover the other kinds too.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from _old_programs import keras, method


def plant(fault: str) -> None:
    """`fault` is `rate*N`, `inputs*N`, `last=ACTIVATION`, `hidden=ACTIVATION` or `kernel=N`, for the first kernel."""
    what, _, value = fault.replace("*", "=").partition("=")
    real_compile, real_fit = method("compile"), method("fit")

    @functools.wraps(real_compile)
    def compile(self: Any, optimizer: Any = "rmsprop", *args: Any, **given: Any) -> None:
        optimizer = keras.optimizers.get(optimizer)
        weighted = [layer for layer in self.layers if hasattr(layer, "kernel_initializer")]
        activated = [layer for layer in self.layers if hasattr(layer, "activation")]
        if what == "rate":
            optimizer.learning_rate = float(np.asarray(optimizer.learning_rate)) * float(value)
        elif what == "kernel":
            first = getattr(weighted[0], "cell", weighted[0])
            first.kernel_initializer = keras.initializers.Constant(float(value))
            for kernel in first.weights[:1]:
                kernel.assign(np.full(kernel.shape, float(value), "f4"))
        elif what == "last":
            activated[-1].activation = keras.activations.get(value)
        elif what == "hidden":
            for layer in activated[:-1]:
                if layer.activation is not keras.activations.linear:
                    getattr(layer, "cell", layer).activation = keras.activations.get(value)
        real_compile(self, optimizer, *args, **given)

    @functools.wraps(real_fit)
    def fit(self: Any, x: Any, *args: Any, **given: Any) -> Any:
        if given.get("validation_data") is not None:
            inputs, *rest = given["validation_data"]
            given["validation_data"] = (inputs * float(value), *rest)
        return real_fit(self, x * float(value), *args, **given)

    if what == "inputs":
        keras.Model.fit = fit
    else:
        keras.Model.compile = compile
