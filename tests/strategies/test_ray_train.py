import pickle

import fake_gpus
import pytest
import tensorflow as tf
from private import _describe, _exception_of, _Outcomes, require_gpus, worker_strategy
from tensorflow.python.eager import context


def test_only_a_start_after_one_that_began_the_run_resumes_it():
    outcomes = _Outcomes()
    assert not outcomes.arrive("refused the path")
    assert not outcomes.arrive("second")
    outcomes.begin("second")
    assert not outcomes.arrive("second"), "a late worker of the same start"
    assert outcomes.arrive("third")


def test_the_cause_is_the_last_starts_first_error_that_is_no_lost_peer():
    outcomes = _Outcomes()
    outcomes.arrive("first")
    outcomes.fail(_describe(0, KeyError("earlier")))
    outcomes.arrive("second")
    for rank, error in enumerate([tf.errors.UnavailableError(None, None, "gone"), ValueError(), OSError()]):
        outcomes.fail(_describe(rank, error))
    assert type(_exception_of(outcomes.cause(), Exception())) is ValueError


def test_an_exception_that_pickle_cannot_rebuild_keeps_its_text():
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    failure = _describe(3, Odd("this", "that"))
    with pytest.raises(TypeError):
        pickle.loads(failure.error)
    with pytest.raises(RuntimeError, match=r"Worker 3 failed with .*Odd: this and that"):
        raise _exception_of(failure, Exception())


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs, in a TensorFlow context that has not been initialized."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "100,101")
    own = context.context()
    context._set_context(context.Context())
    with fake_gpus.listed():
        yield tf.config.list_physical_devices("GPU")
    context.context()._clear_caches()  # of tensors, which must not outlive their context
    context._set_context(own)


def growth(gpus):
    return [tf.config.experimental.get_memory_growth(gpu) for gpu in gpus]


def test_fewer_gpus_than_assigned_are_refused(gpus):
    require_gpus(2)
    with pytest.raises(RuntimeError, match=r"3 GPU\(s\), but TensorFlow finds 2.*100,101.*gpus_per_worker=2"):
        require_gpus(3)


def test_memory_growth_can_be_set_after_a_mirrored_strategy_has_initialized_tensorflow(gpus):
    assert isinstance(worker_strategy(1), tf.distribute.MirroredStrategy)
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    with pytest.raises(RuntimeError, match="after being initialized"):
        tf.config.experimental.set_memory_growth(gpus[0], False)


def test_one_worker_with_one_gpu_is_left_to_configure_it(gpus):
    tf.config.set_visible_devices(gpus[0], "GPU")
    assert worker_strategy(1) is tf.distribute.get_strategy()
    assert growth(gpus) == [None, None]
    tf.config.experimental.set_memory_growth(gpus[0], False)


@pytest.mark.parametrize(
    ("on_import", "expected"),
    [
        (lambda gpu: tf.config.experimental.set_memory_growth(gpu, False), False),
        (
            lambda gpu: tf.config.set_logical_device_configuration(
                gpu, [tf.config.LogicalDeviceConfiguration(64)]
            ),
            None,
        ),
        (lambda gpu: tf.constant(1), None),
    ],
    ids=["no growth", "a memory limit", "an op"],
)
def test_what_the_users_module_did_on_import_stands(gpus, on_import, expected):
    for gpu in gpus:
        on_import(gpu)
    assert isinstance(worker_strategy(1), tf.distribute.MirroredStrategy)
    assert growth(gpus) == [expected] * 2
