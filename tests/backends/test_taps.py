"""Taps in hand-written steps, against NumPy. Like all of this folder, it runs on each back end."""

import framework
import numpy as np
import pytest
from framework import grad, jit, only_jax, remat
from keras import ops
from stored import assert_close, assert_equal, column, records, values

import capture

X = np.random.default_rng(0).normal(size=(6, 4, 3)).astype("float32")


def run_steps(path, step, batches=X, **options):
    with capture.session(path, on_error="raise", **options):
        for batch in batches:
            with capture.step():
                step(ops.convert_to_tensor(batch))
    assert capture.open(path).complete


@pytest.mark.parametrize("way", [jit, lambda function: function], ids=["compiled", "eager"])
def test_values_gradients_conditions_and_sampling(path, way):
    def loss(x):
        h = capture.tap("h", 2 * x, grad=True, when=x[0, 0] > 0)
        capture.tap("parts", {"half": ops.cast(x, "bfloat16"), "sign": x > 0}, every=3)
        capture.tap("first", x, examples=1, transform=lambda x: ops.sum(x, 1))
        return ops.sum(h * h)

    run_steps(path, way(grad(loss)))
    picked = np.flatnonzero(X[:, 0, 0] > 0)
    assert 0 < len(picked) < len(X)
    assert column(path, "h", "step") == column(path, "h/grad", "step") == picked.tolist()
    assert_equal(values(path, "h"), list(2 * X[picked]))
    assert_equal(values(path, "h/grad"), list(4 * X[picked]))
    assert_equal(values(path, "parts/sign"), list(X[::3] > 0))
    assert_equal(values(path, "parts/half"), [np.asarray(ops.cast(x, "bfloat16")) for x in X[::3]])
    assert_close(values(path, "first"), X[:, :1].sum(2))


def test_a_function_that_ran_before_records_in_each_session_and_not_between(tmp_path):
    step = jit(lambda x: capture.tap("x", x) + 1)
    for name in ("first", "second"):
        assert_equal([np.asarray(step(ops.convert_to_tensor(X[0])))], [X[0] + 1])
        run_steps(tmp_path / name, step, every=2)
        assert_equal(values(tmp_path / name, "x"), list(X[::2]))


def test_a_function_whose_arguments_change_shape_dtype_and_structure(path):
    step, batches = jit(lambda x: capture.tap("x", x)), [X, X, X, X[:2], X[:2], X.astype("int32"), X]
    with capture.session(path):
        for batch in batches:
            assert_equal([np.asarray(step(ops.convert_to_tensor(batch)))], [batch])
        assert list(step({"key": ops.convert_to_tensor(X)})) == ["key"]
    assert_equal(values(path, "x"), batches)


def test_outside_steps_each_tap_counts_its_own(path):
    step, seen = jit(lambda x: capture.tap("x", x, every=2, callback=lambda r: seen.append(r.value))), []
    with capture.session(path):
        for x in X:
            step(ops.convert_to_tensor(x))
    assert [(record.mode, record.step) for record in records(path, "x")] == [("other", n) for n in (0, 2, 4)]
    assert_equal(seen, list(X[::2]))


@pytest.mark.parametrize("form", ["host", "device"])
def test_statistics_of_awkward_numbers(request, path, form):
    if form == "device":
        request.getfixturevalue("as_on_accelerator")
    normal = np.random.default_rng(1).normal(size=(3, 5000))
    holes = np.where(normal > 1, np.nan, np.where(normal < -1, -np.inf, normal.clip(0)))
    batches = np.float32(
        [normal, normal * 1e30, normal * 1e-25, normal + 1e5, holes, normal * np.nan, normal * 0]
    )
    step = jit(lambda x: capture.tap("x", x, allow_nonfinite=True))
    run_steps(path, step, batches, keep="stats", histogram=True, values_every=4)
    run = capture.open(path)
    assert [value is not None for value in values(path, "x")] == [step % 4 == 0 for step in range(7)]
    for batch, found in zip(batches.astype(float), run.stats("x").itertuples(), strict=True):
        finite = batch[np.isfinite(batch)]
        assert (found.zeros, found.nans, found.infs) == (
            (batch == 0).sum(),
            np.isnan(batch).sum(),
            np.isinf(batch).sum(),
        )
        if finite.size:
            assert (found.min, found.max) == (finite.min(), finite.max())
            np.testing.assert_allclose([found.std, found.l2], [finite.std(), np.linalg.norm(finite)], 1e-5)
            np.testing.assert_allclose(found.mean, finite.mean(), rtol=1e-6, atol=1e-6 * finite.std())
    whole = path.with_name("whole")
    run_steps(whole, step, batches)
    assert run.histogram("x").equals(capture.open(whole).histogram("x"))


def test_fingerprints_are_those_of_the_values(tmp_path):
    step = jit(lambda x: capture.tap("x", x))
    run_steps(tmp_path / "values", step)
    run_steps(tmp_path / "digests", step, keep="fingerprint")
    run_steps(tmp_path / "reversed", step, X[:, ::-1], keep="fingerprint")
    assert capture.diff(tmp_path / "values", tmp_path / "digests").first is None
    assert capture.diff(tmp_path / "values", tmp_path / "reversed").first.step == 0


def test_each_turn_of_a_scan_has_its_value_and_its_gradient(path):
    def loss(x):
        constant = ops.sum(x)

        def turn(carry, row):
            capture.tap("constant", constant)  # which JAX would move out of the loop
            carry = capture.tap("carry", 2 * carry + row, grad=True)
            return carry, carry

        return ops.sum(ops.scan(turn, ops.zeros(3), x)[0])

    run_steps(path, framework.traced(grad(loss)), X[:2])
    carries = [sum(2 ** (t - s) * x[s] for s in range(t + 1)) for x in X[:2] for t in range(4)]
    assert_close(values(path, "carry"), carries)
    assert_close(values(path, "constant"), X[:2].sum((1, 2)).repeat(4))
    found = {(one.step, one.call): one.value[0] for one in records(path, "carry/grad")}
    assert found == {(step, t): 2 ** (3 - t) for step in range(2) for t in range(4)}


def test_only_the_branch_and_the_iterations_that_ran(path):
    def step(x):
        y = ops.cond(x[0, 0] > 0, lambda: capture.tap("yes", x), lambda: capture.tap("no", -x))
        limit = ops.cast(ops.sum(ops.cast(y > 0, "float32")), "int32")
        return ops.while_loop(lambda n: n < limit, lambda n: (capture.tap("n", n) + 1,), (ops.array(0),))

    run_steps(path, jit(step))
    yes = X[:, 0, 0] > 0
    assert_equal(values(path, "yes"), list(X[yes]))
    assert_equal(values(path, "no"), list(-X[~yes]))
    counts = (np.where(yes[:, None, None], X, -X) > 0).sum((1, 2))
    assert [(r.step, r.call, r.value) for r in records(path, "n")] == [
        (step, n, n) for step, count in enumerate(counts) for n in range(count)
    ]


def test_once_under_rematerialization(path):
    block = remat(lambda x: ops.sin(capture.tap("h", 2 * x, grad=True)))
    run_steps(path, jit(grad(lambda x: ops.sum(block(block(x))))), X[:1])
    first, second = 2 * X[0], 2 * np.sin(2 * X[0])
    assert_close(values(path, "h"), [first, second])
    found = sorted(records(path, "h/grad"), key=lambda record: record.call)
    assert_close([one.value for one in found], [2 * np.cos(second) * np.cos(first), np.cos(second)])


def test_a_constant_of_a_compiled_function(path):
    run_steps(path, jit(lambda x: x * capture.tap("rate", ops.convert_to_tensor(0.5))), X[:1])
    assert_equal(values(path, "rate"), [np.float32(0.5)])


def test_a_nan_stops_the_loop_at_its_step(path):
    step = jit(lambda x: capture.tap("log", ops.log(x)))
    with pytest.raises(capture.NonFiniteError, match="'log'"):
        run_steps(path, step, np.float32([[1], [2], [-1], [3]]), on_nonfinite="raise")
    assert column(path, "log", "step") == [0, 1, 2]


@only_jax
def test_a_loop_that_outgrows_its_buffer_is_counted_and_then_fits(path):
    step = jit(lambda end: ops.while_loop(lambda n: n < end, lambda n: (capture.tap("n", n) + 1,), (0,)))
    with pytest.warns(capture.CaptureWarning, match="buffer was full"), capture.session(path) as session:
        for _ in range(2):
            with capture.step():
                step(1500)
    assert session.dropped == {"n": 1500 - 1024}
    assert [int(value) for value in values(path, "n")] == [*range(1024), *range(1500)]


@only_jax
@pytest.mark.parametrize("way", [lambda function: function, remat], ids=["plain", "rematerialized"])
def test_a_while_loop_that_no_gradient_flows_through(path, way):
    def loss(x):
        turn = jit(lambda n, y: (n + 1, capture.tap("y", 2 * y)))
        return ops.sum(x * ops.stop_gradient(ops.while_loop(lambda n, _: n < 2, turn, (0, x))[1]))

    run_steps(path, jit(lambda x: capture.tap("gradient", grad(way(loss))(x))), X[:1])
    assert_equal(values(path, "y"), [2 * X[0], 4 * X[0]])
    assert_equal(values(path, "gradient"), [4 * X[0]])


@only_jax
@pytest.mark.parametrize("way", [lambda function: function, jit], ids=["in the body", "deeper"])
def test_a_rematerialized_scan_keeps_a_tap_of_what_does_not_change(path, way):
    def loss(x):
        twice = way(lambda x: capture.tap("twice", 2 * x))
        return ops.sum(framework.jax.lax.scan(lambda y, _: (y * twice(x), None), x, length=3)[0])

    run_steps(path, jit(lambda x: capture.tap("gradient", grad(remat(loss))(x))), X[:1])
    assert_equal(values(path, "twice"), [2 * X[0]] * 3)
    assert_close(values(path, "gradient"), [32 * X[0] ** 3])


@only_jax
def test_a_while_loop_tests_its_condition_no_more_often(path):
    jax, tested = framework.jax, []

    def going(n):
        jax.debug.callback(lambda n: tested.append(int(n)), n)
        return capture.tap("n", n) < 2

    run_steps(path, jit(lambda n: jax.lax.while_loop(going, lambda n: capture.tap("n", n) + 1, n)), [0])
    jax.effects_barrier()
    assert sorted(tested) == [0, 1, 2]
    assert values(path, "n") == [0, 0, 1, 1, 2]


@only_jax
def test_a_mapped_while_loop_stops_each_element_at_its_own_end(path):
    def count(end):
        return framework.jax.lax.while_loop(lambda n: n < end, lambda n: capture.tap("n", n) + 1, 0 * end)

    run_steps(path, jit(lambda ends: capture.tap("ends", framework.jax.vmap(count)(ends))), [[1, 3]])
    assert np.array_equal(values(path, "n"), [[0, 0], [1, 1], [1, 2]])
    assert np.array_equal(values(path, "ends"), [[1, 3]])


@only_jax
def test_a_mapped_axis_comes_first_and_each_device_is_a_replica(path):
    jax = framework.jax

    def loss(x):
        return (capture.tap("row", x, grad=True) ** 2).sum()

    def on_device(x):
        return jax.grad(lambda x: jax.vmap(loss, 1)(x).sum())(x)

    run_steps(path, jax.pmap(on_device), [X[:4]])
    for replica in range(4):
        assert_equal(values(path, "row", replica=replica), [X[replica].T])
        assert_equal(values(path, "row/grad", replica=replica), [2 * X[replica].T])


@only_jax
def test_donated_arguments_a_reference_as_the_condition_and_a_custom_gradient(path):
    jax = framework.jax
    wanted = jax.new_ref(np.True_)
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, gradient: (capture.tap("back", 2 * gradient),))

    def update(w):
        return w + jax.grad(lambda w: double(capture.tap("w", w, when=wanted)).sum())(w)

    step, w = jax.jit(update, donate_argnums=0), ops.zeros(2)
    with capture.session(path):
        for number in range(4):
            wanted[...] = np.bool_(number != 1)
            with capture.step():
                old, w = w, step(capture.tap("before", w))
            assert old.is_deleted()
    assert [value[0] for value in values(path, "w")] == [0, 4, 6]
    assert [value[0] for value in values(path, "before")] == [0, 2, 4, 6]
    assert [value[0] for value in values(path, "back")] == [2] * 4


@only_jax
def test_explicit_sharding_of_the_axes_that_are_cut_and_reduced(path, as_on_accelerator):
    jax, x = framework.jax, np.tile(X[0], 2732)
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (jax.sharding.AxisType.Explicit,) * 2)

    def step(x):
        capture.tap("first", x, examples=1)
        capture.tap("all", x, keep="stats", histogram=True)

    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows", "columns")))
    with capture.session(path, on_error="raise"):
        jit(step)(sharded)
        capture.tap("first", sharded, examples=1)
        with jax.set_mesh(mesh):
            jit(step)(sharded)
    assert_equal(values(path, "first"), [x[:1]] * 3)
    assert_close(capture.open(path).stats("all")["std"], [x.std()] * 2)


@only_jax
def test_with_jit_turned_off_arguments_are_not_jaxs_arrays(path):
    step = jit(lambda x, rate: capture.tap("x", x) * capture.tap("rate", rate))
    with capture.session(path), framework.jax.disable_jit():
        step(X, 0.5)
    assert_equal([*values(path, "x"), *values(path, "rate")], [X, np.float32(0.5)])


@only_jax
def test_jaxs_own_check_names_the_op_at_a_later_step(path):
    step = jit(lambda x: ops.log(capture.tap("x", x)))
    with framework.jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        run_steps(path, step, np.float32([[1], [2], [3], [-1]]))


@only_jax
def test_jax_finds_no_leaked_tracer(path):
    with framework.jax.checking_leaks():
        run_steps(path, jit(grad(lambda x: ops.sum(3 * capture.tap("x", x, grad=True)))), X[:1])
    assert_equal(values(path, "x/grad"), [np.full_like(X[0], 3)])


@only_jax
def test_a_function_that_one_of_jaxs_has_compiled_is_traced_again(path):
    def positive(x):
        return capture.tap("x", x)

    def step(x):
        return framework.jax.numpy.piecewise(x, [x > 0], [positive, 0])

    step(X[0])
    run_steps(path, step, X[:1])
    assert_equal(values(path, "x"), [X[0]])


@only_jax
def test_a_function_whose_cache_is_cleared_is_traced_again(path):
    factors = iter([2, 3, 4])
    step = jit(lambda x: capture.tap("x", x * next(factors)))
    run_steps(path, lambda x: (step(x), step.clear_cache()), X[:3])
    assert_equal(values(path, "x"), [2 * X[0], 3 * X[1], 4 * X[2]])


@only_jax
def test_a_function_runs_on_the_mesh_that_is_set_for_each_call(path):
    jax, step = framework.jax, jit(lambda x: capture.tap("x", x) + 1)
    with capture.session(path):
        for devices in [jax.devices()[:2]] * 3 + [jax.devices()[2:]]:
            with jax.set_mesh(jax.make_mesh((2,), ("rows",), devices=devices)):
                assert step(X).devices() == set(devices)


@only_jax
def test_an_eager_op_is_not_compiled_again_for_each_session(tmp_path):
    jax, counts = framework.jax, []
    for name in ("first", "second"):
        with capture.session(tmp_path / name):
            jax.lax.cbrt(capture.tap("x", jax.device_put(X)))
        programs = jax.devices()[0].client.live_executables()
        counts.append(sum(one.hlo_modules()[0].name == "jit_cbrt" for one in programs))
    assert counts == [1, 1]


@only_jax
def test_jax_lists_the_same_residuals_and_lines_in_a_session(path, capsys):
    from jax.ad_checkpoint import print_saved_residuals

    print_saved_residuals(ops.sin, X[0])
    bare = capsys.readouterr().out
    with capture.session(path):
        print_saved_residuals(ops.sin, capture.tap("x", X[0]))
    assert capsys.readouterr().out == bare


@only_jax
def test_what_jax_cannot_do_names_its_cause(path):
    import tensorflow as tf
    from jax.experimental import sparse

    step = jit(lambda x: capture.tap("x", x))
    with pytest.warns(capture.CaptureWarning, match="ahead of time"), capture.session(path):
        step(X)
        jit(lambda x: capture.tap("x", x)).lower(X).compile()(X)
        with pytest.raises(TypeError, match="'jax' back end"):
            capture.watch_ops("*")
        with pytest.raises(TypeError, match="'jax' back end"):
            capture.launch(print, path)
        with pytest.raises(TypeError, match="'jax' back end"):
            capture.watch(tf.Module())
        for value in (
            tf.ones(2),
            np.array(["text"]),
            sparse.BCOO((X[0, 0], np.eye(3, 1, dtype=int)), shape=(3,)),
        ):
            with pytest.raises(TypeError, match="'jax' back end"):
                capture.tap("plain", value)
        with pytest.raises(TypeError, match="key_data"):
            capture.tap("key", framework.jax.random.key(0))
