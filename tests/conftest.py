import gc
import importlib
import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.pop("CAPTURE_DISABLE", None)

import tensorflow as tf
from private import replace

pytest_plugins = ["ray_fixtures", "s3_fixtures"]
ON_TF_KERAS = {
    f"test_{name}" for name in ("keras", "watch", "health", "patch", "replay", "resuming", "internals")
}

# Replicas need devices, which must be made before TensorFlow runs anything.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs every case of a test on Keras 3, and in the files of `ON_TF_KERAS` its first on tf-keras too."""
    seen = set()
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
        if getattr(item, "callspec", None) and item.callspec.params.get("keras") == "tf_keras":
            if (item.path, item.originalname) in seen or item.path.stem not in ON_TF_KERAS:
                item.add_marker(pytest.mark.slow)
            seen.add((item.path, item.originalname))


@pytest.fixture
def path(tmp_path):
    """Where a test's run goes."""
    return tmp_path / "run"


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    """Keras 3 and tf-keras in turn."""
    line = importlib.import_module(request.param)
    line.utils.set_random_seed(0)
    yield line
    line.mixed_precision.set_global_policy("float32")


@pytest.fixture(params=["eager", "graph", "xla"])
def compiled(request):
    """A decorator that runs a function in each way in turn. Its `way` says which."""

    def decorate(function, **options):
        if request.param == "eager":
            return function
        return tf.function(function, jit_compile=request.param == "xla", **options)

    decorate.way = request.param
    return decorate


@pytest.fixture
def as_on_accelerator(monkeypatch):
    """Statistics are traced as they are for a GPU, and are not left to the host."""
    replace(monkeypatch, MOST_SCANNED_BYTES=0)


@pytest.fixture(scope="session")
def mirrored():
    """Two replicas that use collectives. Those of two strategies clash in one process, so all tests share this."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture(autouse=True, scope="module")
def _forget_earlier_modules():
    """TensorFlow keeps many graphs for good, and each full garbage collection would walk them all again."""
    gc.collect()
    gc.freeze()
