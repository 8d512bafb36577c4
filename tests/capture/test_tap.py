import collections
import threading

import numpy as np
import pytest
import tensorflow as tf
from stored import assert_close, assert_same_bits, column, records, values

import capture

DTYPES = [
    *(tf.bool, tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
    *(tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128),
    tf.dtypes.experimental.float8_e4m3fn,
]


def random_bits(rng, dtype, shape):
    """Any bits at all, so NaNs with payloads and subnormals too."""
    if dtype == tf.bool:
        return np.asarray(rng.random(shape) < 0.5)
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.size), dtype.as_numpy_dtype).reshape(shape)


@pytest.mark.parametrize("known", ["shape", "rank", "columns", "nothing"])
def test_every_dtype_comes_back_bit_for_bit(path, compiled, known):
    rng = np.random.default_rng(0)
    shapes = {"shape": [(7, 3), ()], "nothing": [(7, 3), (), (2, 1, 0)]}.get(known, [(67, 3), (0, 3), (1, 3)])
    spec = {"rank": [None, None], "columns": [None, 3], "nothing": None}
    signature = [[tf.TensorSpec(spec[known], dtype) for dtype in DTYPES]] if known in spec else None
    step = compiled(lambda xs: [capture.tap(x.dtype.name, x) for x in xs] and None, input_signature=signature)
    given = [[random_bits(rng, dtype, shape) for dtype in DTYPES] for shape in shapes]
    with capture.session(path, on_nonfinite="ignore"):
        for arrays in given:
            step([tf.constant(array) for array in arrays])
    for index, dtype in enumerate(DTYPES):
        for got, arrays in zip(values(path, dtype.name), given, strict=True):
            assert_same_bits(got, arrays[index])


@pytest.mark.parametrize("rows", [None, 32], ids=["unknown", "known"])
@pytest.mark.parametrize("tight", [False, True], ids=["roomy", "tight"])
def test_large_values_among_small_ones(path, compiled, rows, tight):
    """Large values of whole pages are written apart from the others, and there are more here than can be."""
    rng = np.random.default_rng(0)
    kinds = [(dtype, width) for dtype in DTYPES for width in (1024, 3)] + [(tf.float32, 1024)] * 2
    signature = [[tf.TensorSpec([rows, width], dtype) for dtype, width in kinds]]
    step = compiled(lambda xs: capture.tap("x", xs) and None, input_signature=signature)
    given = [
        [random_bits(rng, dtype, (length, width)) for dtype, width in kinds]
        for length in ([rows] * 3 if rows else [32, 0, 5])
    ]
    # A compiled step must fit its buffer. Any other may overflow it.
    buffer = "auto" if not tight else "3MiB" if compiled.way == "xla" else "64KiB"
    with capture.session(path, on_nonfinite="ignore", buffer=buffer):
        for arrays in given:
            step([tf.constant(array) for array in arrays])
    for index in range(len(kinds)):
        for got, arrays in zip(values(path, f"x/{index}"), given, strict=True):
            assert_same_bits(got, arrays[index])


@pytest.mark.parametrize("width", [3, 1024])
@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.int64, tf.bool])
def test_a_size_that_depends_on_the_data(path, compiled, dtype, width):
    step = compiled(lambda x, keep: capture.tap("kept", tf.boolean_mask(x, keep)))
    x = np.arange(5 * width).reshape(5, width).astype(dtype.as_numpy_dtype)
    masks = [np.arange(5) % 2 == 0, np.zeros(5, bool), np.ones(5, bool)]
    with capture.session(path):
        for mask in masks:
            step(tf.constant(x), tf.constant(mask))
    for got, mask in zip(values(path, "kept"), masks, strict=True):
        assert_same_bits(got, x[mask])


def test_loops_branches_and_nested_functions_keep_program_order(path, compiled):
    inner = compiled(lambda x: capture.tap("inner", x + 100))
    with capture.session(path):

        @compiled
        def step(x):
            capture.tap("first", x)
            inner(x)
            capture.tap("second", x)
            for i in tf.range(3):
                capture.tap("i", i)
                if i == 1:
                    capture.tap("branch", x * 2)
                capture.tap("i", -i)
            inner(x + 1)
            capture.tap("last", x)

        for x in (1.0, 2.0):
            with capture.step():
                step(tf.constant(x))

    index = capture.open(path).index().sort_values("seq")
    one = ["first", "inner", "second", "i", "i", "i", "branch", "i", "i", "i", "inner", "last"]
    assert list(index["name"]) == one * 2
    assert list(index["seq"]) == list(range(24))
    assert column(path, "i", "call", step=1) == [0, 1, 2, 3, 4, 5]
    assert values(path, "i", step=1) == [0, 0, 1, -1, 2, -2]
    assert values(path, "inner") == [101, 102, 102, 103]
    assert values(path, "branch") == [2, 4]


def test_outside_steps_each_reach_is_a_step_whether_or_not_when_holds(path, compiled):
    step = compiled(lambda x: capture.tap("x", x, when=x % 3 != 0))
    with capture.session(path, every=2):
        for x in range(9):
            step(tf.constant(x))
    found = records(path, "x")
    assert [(r.step, r.value, r.mode, r.call, r.epoch) for r in found] == [
        (n, n, "other", 0, None) for n in (2, 4, 8)
    ]


def test_structures_are_named_by_key_and_returned_as_they_were(path, compiled):
    Pair = collections.namedtuple("Pair", "left right")
    variable = tf.Variable(5.0)

    @compiled
    def step(x):
        given = {"a": x, "b": [x + 1, None, (x + 2,)], "p": Pair(x + 3, variable)}
        assert capture.tap("n", given) is given
        variable.assign_add(1)

    with capture.session(path):
        step(tf.constant(1.0))
    found = {name: values(path, name) for name in capture.open(path).taps}
    assert found == {"n/a": [1], "n/b/0": [2], "n/b/2/0": [3], "n/p/left": [4], "n/p/right": [5]}


@pytest.mark.parametrize("way", [lambda f: f, tf.function])
def test_strings_ragged_and_sparse(path, way):
    ragged = tf.ragged.constant([[[1, 2], []], [[3]]])
    sparse = tf.SparseTensor([[0, 1], [2, 0]], [1.5, 2.5], [3, 2])

    @way
    def step(text, ragged, sparse):
        capture.tap("before", tf.size(text))
        capture.tap("v", {"text": text, "ragged": ragged, "sparse": sparse, "words": tf.strings.split(text)})
        capture.tap("after", tf.size(text))

    with capture.session(path):
        for _ in range(2):
            step(tf.constant(["é b", "\0"]), ragged, sparse)
    assert values(path, "v/text")[1].tolist() == ["é b".encode(), b"\0"]
    assert values(path, "v/words")[1].to_list() == [["é".encode(), b"b"], [b"\0"]]
    assert values(path, "v/ragged")[1].to_list() == ragged.to_list()
    assert_same_bits(values(path, "v/sparse")[1].to_dense(), tf.sparse.to_dense(sparse))
    assert column(path, "before", "seq") + column(path, "after", "seq") == [0, 6, 5, 11]


def test_strings_under_xla_are_refused_while_tracing(path):
    step = tf.function(lambda: capture.tap("text", tf.constant("a")), jit_compile=True)
    with pytest.raises(TypeError, match=r"'text' holds strings.*XLA.*exclude="), capture.session(path):
        step()


def test_a_callback_gets_the_record_and_a_dict_gets_one_call(path, compiled):
    seen = []

    @compiled
    def step(x):
        capture.tap("one", x, callback=seen.append)
        capture.tap("locals", {"x": x, "y": [x * 2]}, callback=seen.append)

    with capture.session(path, keep="stats"):
        for number in (4, 9):
            with capture.step(number):
                step(tf.constant([float(number)]))
                assert len(seen) == (2 if number == 4 else 4)
    assert [(r.name, r.step) for r in seen] == [("one", 4), ("locals", 4), ("one", 9), ("locals", 9)]
    assert (seen[2].value, seen[3].value) == ([9], {"x": [9], "y": [[18]]})
    assert list(capture.open(path).stats("locals/y/0")["mean"]) == [8, 18]


def test_a_callback_that_raises_obeys_on_error(tmp_path, compiled):
    step = compiled(lambda x: capture.tap("x", x, callback=lambda record: 1 / 0))
    with (
        pytest.warns(capture.CaptureWarning, match="ZeroDivisionError") as warned,
        capture.session(tmp_path / "a"),
    ):
        [step(tf.constant(x)) for x in range(3)]
    assert len([w for w in warned if w.category is capture.CaptureWarning]) == 1
    assert values(tmp_path / "a", "x") == [0, 1, 2]
    with pytest.raises(capture.CaptureError) as raised, capture.session(tmp_path / "b", on_error="raise"):
        [step(tf.constant(x)) for x in range(3)]
    assert "1 / 0" in raised.value.__notes__[0]
    assert values(tmp_path / "b", "x") == [0]


def ops_of(function, *args):
    graph = tf.function(function).get_concrete_function(*args).graph
    return [(op.name, op.type, [t.name for t in op.inputs]) for op in graph.get_operations()]


def test_with_no_session_or_when_excluded_a_tap_adds_no_op(path):
    x = tf.ones([2])
    plain = ops_of(lambda x: tf.tanh(x) * 2, x)

    def tapped(x):
        return capture.tap("h", tf.tanh(x), grad=True, when=True, callback=print) * 2

    assert ops_of(tapped, x) == plain
    with capture.session(path, exclude="h*"):
        assert ops_of(tapped, x) == plain


def test_a_function_traced_outside_xla_can_then_be_called_under_it(path):
    inner = tf.function(lambda x: capture.tap("x", x))
    with capture.session(path):
        inner(tf.constant(1.0))
        tf.function(lambda x: inner(x), jit_compile=True)(tf.constant(2.0))
    assert values(path, "x") == [1, 2]


@pytest.mark.parametrize("jit", [False, True])
def test_threads_do_not_overwrite_each_other(path, jit):
    step = tf.function(lambda x: capture.tap("x", tf.fill([300], x)), jit_compile=jit)
    with capture.session(path, buffer="64KiB"):
        step(tf.constant(-1))
        threads = [
            threading.Thread(target=lambda start=start: [step(tf.constant(start + i)) for i in range(150)])
            for start in (0, 150, 300)
        ]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    found = values(path, "x")
    assert sorted(value[0] for value in found) == list(range(-1, 450))
    assert all((value == value[0]).all() for value in found)
    assert sorted(column(path, "x", "step")) == list(range(451))  # a call may end before an earlier one


def test_a_tap_in_a_parallel_dataset_records_every_element(path):
    with capture.session(path):
        inner = tf.function(lambda x: capture.tap("x", x, when=x != 7))
        inner(tf.constant(-1, tf.int64))
        assert len(list(tf.data.Dataset.range(200).map(inner, num_parallel_calls=4))) == 200
    assert sorted(values(path, "x")) == [n for n in range(-1, 200) if n != 7]


def test_a_tap_in_vectorized_map_is_reported(path):
    with pytest.warns(capture.CaptureWarning, match=r"'row'.*vectorized_map.*map_fn"), capture.session(path):
        result = tf.vectorized_map(lambda row: capture.tap("row", row) * 2, tf.ones([3, 2]))
    assert_close([result], [np.full((3, 2), 2)])
    assert capture.open(path).dropped == {"row": 1}


def test_examples_and_dims(path, compiled):
    step = compiled(lambda x: capture.tap("t", {"x": x}, dims=("example", "unit")))
    x = np.arange(12.0).reshape(4, 3)
    with capture.session(path, examples=2):
        step(tf.constant(x))
        step(tf.constant(x[:1]))
    assert_close(values(path, "t/x"), [x[:2], x[:1]])
    assert capture.open(path)["t/x"].dims == ("record", "example", "unit")


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("x", 3.0), {}, TypeError, "can't record a float.*convert_to_tensor"),
        (("x", np.ones(2)), {}, TypeError, "can't record a ndarray"),
        (("x", None), {}, TypeError, "can't record a NoneType"),
        ((tf.ones(2), "x"), {}, TypeError, "name comes first"),
        (("", tf.ones(2)), {}, ValueError, "0 characters"),
        (("x" * 1025, tf.ones(2)), {}, ValueError, "1 to 1024"),
        (("x", tf.ones([1] * 17)), {}, ValueError, "17 axes.*limit is 16"),
        (("x", tf.ones(2)), {"every": 0}, ValueError, "`every` is 0"),
        (("x", tf.ones(2)), {"keep": "all"}, ValueError, "'values', 'stats'"),
        (("x", tf.ones(2)), {"when": tf.ones(2, tf.bool)}, TypeError, "scalar bool"),
        (("x", tf.ones(2)), {"when": "yes"}, TypeError, "scalar bool"),
        (("x", tf.ones(2)), {"dims": ("a", "b")}, ValueError, "names 2 axes"),
        (("x", tf.ones(2)), {"callback": 3}, TypeError, "must be a function"),
        (("x", tf.ones(2, tf.int32)), {"grad": True}, TypeError, "int32 has no gradient"),
        (("x", {"a/b": tf.ones(2), "a": {"b": tf.ones(2)}}), {}, ValueError, "both be named 'x/a/b'"),
    ],
)
def test_bad_taps_say_why_and_harm_nothing(path, arguments, options, error, message):
    with capture.session(path):
        capture.tap("good", tf.constant(1))
        with pytest.raises(error, match=message):
            capture.tap(*arguments, **options)
    assert capture.open(path).taps == ["good"]


def test_a_record_past_the_size_limit_is_refused_while_tracing(path):
    with pytest.raises(ValueError, match=r"4\.0 GiB.*limit is 2 GiB"), capture.session(path):
        tf.function(lambda x: capture.tap("x", x)).get_concrete_function(tf.TensorSpec([1 << 15, 1 << 15]))


def test_examples_of_a_value_of_unknown_rank(path, compiled):
    step = compiled(lambda x: capture.tap("x", x, examples=2), input_signature=[tf.TensorSpec(None)])
    x = np.arange(15, dtype="float32").reshape(5, 3)
    with capture.session(path):
        for given in (x, x[:1], x[0], x[0, 1]):
            step(tf.constant(given))
    for got, wanted in zip(values(path, "x"), [x[:2], x[:1], x[0, :2], np.array(x[0, 1])], strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_no_slices_of_an_unknown_shape(path, way):
    def step(rows, indices):
        capture.tap("slices", tf.IndexedSlices(rows, indices))

    with capture.session(path):
        (step if way == "eager" else tf.function(step))(tf.zeros([0, 4]), tf.zeros([0], tf.int64))
    assert values(path, "slices")[0].to_dense().shape == (0, 4)


def test_a_size_that_depends_on_the_data_and_that_the_user_vouches_for(path, compiled):
    def step(x, keep):
        kept = tf.boolean_mask(x, keep)
        kept.set_shape([2, 3])
        capture.tap("t", {"kept": kept, "all": x})

    x = np.arange(12.0).reshape(4, 3)
    with capture.session(path):
        compiled(step)(tf.constant(x), tf.constant([False, True, False, True]))
    assert_close(values(path, "t/kept") + values(path, "t/all"), [x[1::2], x])


@pytest.mark.parametrize("keep", ["values", "stats"])
def test_check_numerics_takes_no_word_of_ours_for_a_nan(path, keep):
    tf.debugging.enable_check_numerics()
    try:
        with capture.session(path, keep=keep):
            step = tf.function(lambda x: capture.tap("x", {"all": x, "none": x[:0]}))
            step(tf.constant([-1, 3]))
            with pytest.raises(tf.errors.InvalidArgumentError, match="Inf"):
                tf.math.log(0.0)
    finally:
        tf.debugging.disable_check_numerics()
    assert list(capture.open(path).stats("x/all")[["min", "max"]].iloc[0]) == [-1, 3]


def test_constants_keep_their_bits(path, compiled):
    """As floats these are subnormal, or zeros of either sign, which an optimizer may take for equal."""
    given = {
        "small": np.array([1000, 2], "int32"),
        "zeros": np.array([0.0, -0.0], "float32"),
        "wide": np.arange(3),
        "many small": np.full(8192, 7, "int32"),
        "many others": np.full(8192, 9, "int32"),
        "many zeros": np.zeros(8192, "float32"),
        "many signed zeros": np.tile(np.array([0.0, -0.0], "float32"), 4096),
    }

    def constants():
        return {name: tf.constant(array) for name, array in given.items()}

    with capture.session(path):
        compiled(lambda: capture.tap("c", constants()) and None)()
    if compiled.way == "xla" and tf.__version__.startswith("2.16."):  # it loses these signs with no tap, too
        untapped = compiled(constants)()
        given |= {name: untapped[name].numpy() for name in ("zeros", "many signed zeros")}
    for name, array in given.items():
        assert_same_bits(values(path, f"c/{name}")[0], array)
