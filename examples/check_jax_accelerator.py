"""Checks that taps are exact on JAX's devices here, and prints what they cost a step. It needs no TensorFlow or Ray."""

import argparse
import contextlib
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import capture

LAYERS = 8
SETTINGS = {
    "no capture": None,
    "no capture again": None,
    "every=100": {"every": 100},
    'keep="stats"': {"keep": "stats"},
    "all values": {},
}


def spread(array, *axes):
    """With these axes split among all devices."""
    mesh = jax.sharding.Mesh(jax.devices(), ["batch"])
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*axes)))


def check(path):
    @jax.jit
    def step(x):
        gradient = jax.grad(lambda x: jnp.sum(capture.tap("x", x, grad=True) ** 2))(x)
        capture.tap("half", x.astype(jnp.bfloat16))
        capture.tap("stats", gradient, keep="stats", histogram=True)

    data = np.random.default_rng(0).integers(-100, 100, (60, 64 * jax.device_count(), 128)).astype("float32")
    with capture.session(path, every=2, on_error="raise"):
        for batch in data:
            with capture.step():
                step(spread(batch, "batch"))

    run, wanted = capture.open(path), data[::2]
    for name, factor in (("x", 1), ("half", 1), ("x/grad", 2)):
        np.testing.assert_array_equal(run[name].values.astype("float32"), factor * wanted)
    np.testing.assert_allclose(run.stats("stats")["std"], 2 * wanted.std((1, 2)), rtol=1e-4)
    print(f"Exact on {jax.device_count()} x {jax.devices()[0].device_kind}")


@jax.jit
@jax.grad
def dense_layers(kernels, x):
    for index, kernel in enumerate(kernels):
        x = capture.tap(f"dense_{index}", jnp.tanh(x @ kernel))
    return jnp.mean(x**2)


def seconds_per_step(kernels, x, options, steps):
    """With the time that it takes to store the records, and without the time to compile."""

    def run(count):
        for _ in range(count):
            with capture.step():
                result = dense_layers(kernels, x)
        jax.block_until_ready(result)
        flush()

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        flush = lambda: None  # noqa: E731
        if options is not None:
            flush = stack.enter_context(capture.session(f"{folder}/run", on_error="raise", **options)).flush
        run(2)  # a step that is recorded, and one that may not be
        start = time.perf_counter()
        run(steps)
        return (time.perf_counter() - start) / steps


def measure(arguments):
    width = arguments.width or (256 if jax.default_backend() == "cpu" else 2048)
    kernels = [spread(np.eye(width, dtype="float32")) for _ in range(LAYERS)]
    x = spread(np.random.default_rng(0).random((128 * jax.device_count(), width), "float32"), "batch")
    # The settings take turns, since a machine's speed drifts.
    times = np.array(
        [
            [seconds_per_step(kernels, x, options, arguments.steps) for options in SETTINGS.values()]
            for _ in range(arguments.rounds)
        ]
    )
    print(
        f"  {LAYERS} tapped layers of width {width} take {np.median(times[:, 0]) * 1e3:.2f} ms a step with no capture,",
        f"and give {LAYERS * x.nbytes / 2**20:.3g} MiB. Overhead:",
    )
    for name, ratio in list(zip(SETTINGS, np.median(times / times[:, :1], axis=0), strict=True))[1:]:
        print(f"    {name:18}{ratio - 1:+5.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, help="of the layers: by default 2048, or 256 on a CPU")
    parser.add_argument("--steps", type=int, default=100, help="in a round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.rounds, 1 if arguments.width is None else arguments.width) < 1:
        parser.error("--width, --steps and --rounds must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        check(f"{folder}/run")
    measure(arguments)
