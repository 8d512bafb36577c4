import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from private import SIDE, STATS, bin_edges, replace
from stored import column, values

import capture

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=(300, 70))
CASES = {
    "relu": np.maximum(NORMAL, 0).astype("float32"),
    "mean-dwarfs-spread": (1e6 + NORMAL).astype("float32"),
    "huge": (1e30 * NORMAL).astype("float32"),
    "tiny": (1e-30 * NORMAL).astype("float32"),
    "float16": (6e4 + 100 * NORMAL).astype("float16"),
    "bfloat16": (100 + NORMAL).astype(tf.bfloat16.as_numpy_dtype),
    "float64": 1e12 + NORMAL,
    "huge-float64": 1e150 * NORMAL,
    "int64": (2**40 + 100 * NORMAL).astype("int64"),
    "uint8": RNG.integers(0, 256, 999).astype("uint8"),
    "bool": NORMAL > 0,
    "complex": (3 + 4j) * np.arange(5).astype("complex64"),
    "nonfinite-complex": np.array(
        [complex(1, np.nan), complex(np.nan, np.inf), -1j * 2, complex(1, np.inf)], "complex64"
    ),
    "tiny-spread": (1e-14 + 3e-20 * NORMAL).astype("float32"),
    "constant": np.full(1001, 0.1, "float32"),
    "nonfinite": np.array([1, np.nan, 0, np.inf, -np.inf, 3, np.nan], "float32"),
    "only-nan": np.array([np.nan], "float32"),
    "empty": np.zeros((0, 3), "float32"),
    "scalar": np.float32(-2),
}


@pytest.fixture(params=["host", "device"])
def reduced_on(request):
    if request.param == "device":
        request.getfixturevalue("as_on_accelerator")


def expected(array):
    x = (
        np.abs(array).astype(float).ravel()
        if np.iscomplexobj(array)
        else np.asarray(array).astype(float).ravel()
    )
    finite = x[np.isfinite(x)]
    moments = [f(finite) if finite.size else np.nan for f in (np.min, np.max, np.mean, np.std)]
    return [x.size, *moments, np.linalg.norm(finite), (x == 0).sum(), np.isnan(x).sum(), np.isinf(x).sum()]


@pytest.mark.parametrize(
    ("keep", "reduced_on"),
    [("stats", "host"), ("stats", "device"), ("values", "host")],
    indirect=["reduced_on"],
)
def test_statistics_match_numpy_in_float64(path, compiled, keep, reduced_on):
    with capture.session(path, keep=keep, on_nonfinite="ignore"):
        compiled(lambda given: capture.tap("t", given) and None)(
            {k: tf.constant(v) for k, v in CASES.items()}
        )
    assert_statistics(path, CASES)


@pytest.mark.usefixtures("as_on_accelerator")
@pytest.mark.slow
def test_many_taps_that_seem_small_are_as_exact_whatever_their_size(path):
    """XLA reduces those of each dtype as one matrix, except the float16 ones, which turn out too long."""
    arrays = {name: np.ravel(a)[:1001] for name, a in CASES.items() if a.dtype in ("float32", "complex64")}
    for index in range(12):
        arrays[f"short{index}"] = (index + RNG.normal(size=index)).astype("float32")
        arrays[f"complex{index}"] = (3 + 4j) * np.arange(index).astype("complex64")
        arrays[f"long{index}"] = (index + RNG.normal(size=500 * index)).astype("float16")
    signature = {name: tf.TensorSpec([None], array.dtype) for name, array in arrays.items()}

    @tf.function(jit_compile=True, input_signature=[signature], autograph=False)
    def step(given):
        capture.tap("t", given | {name: given[name][given[name] > 9] for name in ("short9", "long9")})

    with capture.session(path, keep="stats", on_nonfinite="ignore"):
        step(arrays)
    assert_statistics(path, arrays | {name: arrays[name][arrays[name] > 9] for name in ("short9", "long9")})


@pytest.mark.usefixtures("as_on_accelerator")
@pytest.mark.slow
def test_xla_is_given_a_few_reductions_for_many_taps_only_if_they_are_small(path):
    """Joining large ones would make the step several times slower."""

    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None, 8])], autograph=False)
    def step(x):
        capture.tap("t", [x + index for index in range(64)])

    with capture.session(path, keep="stats"):
        step(tf.ones([4, 8]))
        small, large = (
            step.experimental_get_compiler_ir(tf.ones([n, 8]))("optimized_hlo") for n in (4, 4096)
        )
    assert small.count(" reduce(") < 64 < 2 * 64 <= large.count(" reduce(")
    assert "f32[32,1,128]" in small
    assert "f32[32,256,128]" not in large


def assert_statistics(path, arrays):
    stats = capture.open(path).stats().set_index("name")[list(STATS.names)]
    for name, array in arrays.items():
        row = stats.loc[f"t/{name}"].to_numpy(float)
        wanted = expected(array)
        np.testing.assert_allclose(
            row[[0, 1, 2, 6, 7, 8]], np.array(wanted)[[0, 1, 2, 6, 7, 8]], rtol=0, err_msg=name
        )
        np.testing.assert_allclose(
            row[4:6], wanted[4:6], rtol=1e-5, atol=1e-16 * (name == "constant"), err_msg=name
        )
        np.testing.assert_allclose(
            row[3], wanted[3], rtol=1e-12, atol=1e-5 * np.nan_to_num(wanted[4]), err_msg=name
        )


@pytest.mark.parametrize(("jit", "width"), [(False, 1), (True, 1), (True, 1500)])
@pytest.mark.usefixtures("as_on_accelerator")
def test_many_taps_of_many_sizes_of_which_a_few_are_wild(path, jit, width):
    """They are summarized in batches, and the wild ones again, one by one. XLA joins small ones."""
    arrays = [RNG.normal(size=(3, index % 5 * width)).astype("float32") for index in range(44)]
    arrays[1][0, 0], arrays[4][1, 1:3], arrays[31][2, 0], arrays[33][0] = np.nan, -np.inf, 1e30, 0
    arrays[36] *= 1e-25

    @tf.function(jit_compile=jit, autograph=False)
    def step(tensors, keep):
        capture.tap("t", [*tensors[:4], tf.boolean_mask(tensors[4], keep), *tensors[5:]])

    with capture.session(path, keep="stats", on_nonfinite="ignore"):
        step(list(map(tf.constant, arrays)), tf.constant([False, True, True]))
    arrays[4] = arrays[4][1:]
    assert_statistics(path, dict(enumerate(arrays)))


@pytest.mark.parametrize("jit", [False, True])
def test_counts_past_what_float32_holds(path, jit, reduced_on):
    size = 2**24 + 3
    step = tf.function(lambda x: capture.tap("x", tf.concat([tf.zeros(size), x], 0))[0], jit_compile=jit)
    with capture.session(path, keep="stats", buffer="1KiB"):
        step(tf.constant([4.0]))
    row = capture.open(path).stats("x").iloc[0]
    assert (row["count"], row["zeros"], row["max"]) == (size + 1, size, 4)


def test_histograms_and_statistics_of_sizes_that_depend_on_the_data(path, compiled, reduced_on):
    data = np.concatenate([NORMAL[0] * 10.0 ** RNG.integers(-14, 9, 70), [0, 0, 1, -1, 2, np.inf]]).astype(
        "float32"
    )
    step = compiled(
        lambda x: [
            capture.tap(str(t.size), tf.cast(tf.boolean_mask(x, x != 2), t)) for t in (tf.float32, tf.float64)
        ]
    )
    with capture.session(path, keep="stats", histogram=True, on_nonfinite="ignore"):
        step(tf.constant(data))
        step(tf.constant(data))
    kept = data[(data != 2) & np.isfinite(data)]
    lower, upper = bin_edges()
    inside = [
        (lo <= kept) & (kept < hi) & (kept > 0) if hi > 0 else (lo < kept) & (kept <= hi) & (kept < 0)
        for lo, hi in zip(lower, upper, strict=True)
    ]
    wanted = np.sum(inside, axis=1)
    wanted[SIDE] = 2
    for name in "48":
        assert list(capture.open(path).stats(name)["count"]) == [75, 75]
        assert list(capture.open(path).histogram(name)["count"]) == list(2 * wanted)


@pytest.mark.parametrize("marked", [True, False])
def test_values_on_a_few_steps_beside_statistics_on_all(path, compiled, marked):
    step = compiled(lambda x: (capture.tap("x", tf.stack([x, x + 2])), capture.tap("all", x, keep="values")))
    with capture.session(path, keep="stats", every=2, values_every=3):
        for number in range(7):
            (capture.step()(step) if marked else step)(tf.constant(float(number)))
    assert column(path, "x", "step") == [0, 2, 3, 4, 6]
    assert [None if v is None else v.tolist() for v in values(path, "x")] == [
        [0, 2],
        None,
        [3, 5],
        None,
        [6, 8],
    ]
    assert list(capture.open(path).stats("x")["mean"]) == [1, 3, 4, 5, 7]
    assert values(path, "all") == [0, 2, 4, 6]


def test_statistics_of_sparse_and_ragged_values_cover_what_they_store(path, reduced_on):
    given = {
        "sparse": tf.SparseTensor([[0], [5]], [1.0, 3.0], [9]),
        "ragged": tf.ragged.constant([[1.0], [2.0, 6.0]]),
    }
    with capture.session(path, keep="stats"):
        tf.function(lambda given: capture.tap("graph", given))(given)
        capture.tap("eager", given)
    stats = capture.open(path).stats().set_index("name")
    for way in ("graph", "eager"):
        assert list(stats.loc[f"{way}/sparse", ["count", "mean"]]) == [2, 2]
        assert list(stats.loc[f"{way}/ragged", ["count", "mean"]]) == [3, 3]


def op_types(function):
    graph = function.graph.as_graph_def()
    return {
        node.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for node in nodes
    }


@pytest.mark.parametrize("jit", [False, True])
def test_the_host_and_the_device_agree_on_a_model_with_a_loss_scale(tmp_path, monkeypatch, jit):
    def record(name):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(9, 4, name="words"), keras.layers.Dense(3, "relu", name="dense")]
        model = keras.Sequential([keras.Input((5,), dtype="int32"), *layers])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)), "mse", jit_compile=jit)
        with capture.session(tmp_path / name, keep="stats", histogram=True):
            capture.watch(model, what=("output", "output_grad", "weight_grad"))
            model.fit(np.arange(40).reshape(8, 5) % 7, np.ones((8, 5, 3)), 4, shuffle=False, verbose=0)
        run = capture.open(tmp_path / name)
        return run.stats()[["name", "step", *STATS.names]], [
            run.histogram(tap)["count"].tolist() for tap in run.taps
        ]

    host, host_bins = record("host")
    replace(monkeypatch, MOST_SCANNED_BYTES=0)
    device, device_bins = record("device")
    assert len(host) == 2 * 7
    pd.testing.assert_frame_equal(host, device, rtol=1e-5, atol=1e-8)
    assert not host.equals(device)  # the host adds in float64
    assert host_bins == device_bins


@pytest.mark.parametrize("jit", [False, True])
def test_a_cpu_traces_no_reduction_but_for_what_is_too_much_to_hold(path, monkeypatch, jit):
    replace(monkeypatch, MOST_SCANNED_BYTES=100_000)  # which is room for one of these
    arrays = {name: CASES[name] for name in ("relu", "huge")}
    step = tf.function(lambda given: capture.tap("t", given) and None, jit_compile=jit)
    with capture.session(path, keep="stats"):
        one, both = (step.get_concrete_function(given) for given in ({"relu": CASES["relu"]}, arrays))
        step(arrays)
    assert ("IsFinite" in op_types(one), "IsFinite" in op_types(both)) == (False, True)
    assert_statistics(path, arrays)


def test_under_xla_statistics_need_no_room_in_a_loop_or_for_an_unknown_shape(path):
    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None, 4])])
    def step(x):
        capture.tap("pairs", tf.reshape(x[:, None] * x, [-1]))
        for turn in tf.range(tf.cast(x[0, 0], tf.int32)):
            capture.tap("turn", tf.fill([1 << 18], tf.cast(turn, tf.float32)))

    with capture.session(path, keep="stats", buffer="64KiB"):
        for size in (2, 1200):
            with capture.step():
                step(tf.fill([size, 4], 30.0))
    run = capture.open(path)
    assert run.stats("pairs")[["count", "mean"]].values.tolist() == [[16, 900], [4 * 1200**2, 900]]
    assert run.stats("turn")["max"].tolist() == [*range(30)] * 2


@pytest.mark.parametrize("jit", [False, True])
def test_steps_that_hand_over_more_than_a_queue_holds_are_reduced_as_they_come(path, jit):
    """No flush is due, and a variable that the next step changes is reduced as it was."""
    w = tf.Variable(tf.zeros(4 << 20))
    step = tf.function(lambda: w.assign(capture.tap("w", w, keep="stats") + 1)[0], jit_compile=jit)
    with capture.session(path, flush_every=1000):
        for _ in range(40):
            with capture.step():
                step()
    run = capture.open(path)
    assert run.complete
    assert run.stats("w")[["step", "min", "max"]].values.tolist() == [[n] * 3 for n in range(40)]


@pytest.mark.parametrize("jit", [False, True])
def test_each_replica_has_its_own_statistics_in_a_loop(path, mirrored, jit):
    @tf.function(jit_compile=jit)
    def inner(x):
        capture.tap("known", tf.fill([300, 200], x[0]))
        capture.tap("unknown", tf.tile(x, [5]))

    def on_replica(turn):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        inner(tf.fill([turn + 1], tf.cast(10 * replica + turn, tf.float32)))

    @tf.function
    def step():
        for turn in tf.range(3):
            mirrored.run(on_replica, (turn,))

    with capture.session(path, keep="stats"), capture.step():
        step()
    for name, counts in (("known", [60_000] * 3), ("unknown", [5, 10, 15])):
        stats = capture.open(path).stats(name).sort_values(["replica", "call"])
        assert (stats["mean"].tolist(), stats["count"].tolist()) == ([0, 1, 2, 10, 11, 12], counts * 2)
