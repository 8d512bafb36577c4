"""Makes TensorFlow list the GPUs in `CUDA_VISIBLE_DEVICES`, though they don't exist.

Only the listing is replaced. TensorFlow's own rules say when they may be configured, and ops run on the CPU.
"""

import os
from unittest import mock


def _devices():
    count = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return [b"/physical_device:CPU:0", *(b"/physical_device:GPU:%d" % index for index in range(count))]


def listed():
    return mock.patch("tensorflow.python.pywrap_tfe.TF_ListPhysicalDevices", _devices)


def _install():
    listed().start()


class InWorker:
    """An argument for `capture.launch` that replaces the listing as a worker unpickles it."""

    def __reduce__(self):
        return _install, ()
