"""`transform=`: the user's function, between a tapped value and its record."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from capture._core.spec import CaptureMode, TapSpec
from capture._tf.device import values
from capture._tf.internals import Value


def transformed(spec: TapSpec, form: CaptureMode, value: Value) -> Value:
    """What to record for `value`. Its first examples are cut out before, since the result may have no such axis."""
    assert spec.transform is not None
    try:
        result = spec.transform(values.first_examples(value, form.examples))
    except Exception as error:
        # In a graph it runs as the trace ends, so the traceback doesn't show the tap.
        error.add_note(f"This is in the `transform` of the tap {spec.name!r}.")
        raise
    if not values.is_recordable(result):
        raise TypeError(
            f"The `transform` of the tap {spec.name!r} returned a {type(result).__name__}. "
            "Return one tensor, made with TensorFlow's or Keras's ops."
        )
    if result.dtype == tf.string and value.dtype != tf.string:
        raise TypeError(
            f"The `transform` of the tap {spec.name!r} turned numbers into strings, which no device can make. "
            "Record the numbers, and convert them when you read the run."
        )
    result = values.snapshot(dataclasses.replace(spec, transform=None), result)
    if not form.reduced:
        values.check_size(spec, result, None)
    return result
