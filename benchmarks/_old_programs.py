"""Lets a public Keras program of any age run unedited, offline, seeded, and for a set number of steps.

`verdicts.py` calls `adapt` in a process of the program's own, before it starts `capture run` there. Nothing here knows
any one program. `keras` is whichever line TF_USE_LEGACY_KERAS chose before this module was imported.
"""

from __future__ import annotations

import builtins
import collections
import functools
import gzip
import inspect
import re
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

keras = tf.keras

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
REVIEWS = "cnn-text-classification-tf/data/rt-polaritydata/rt-polarity"
HOUSING = "GUIDER/Dataset/bugs/60267894/Boston.csv"

VALIDATED = 256  # examples; a whole validation set can cost more than all the steps

# A program whose labels have no step counts yet gets as many as fit in SECONDS of CPU time, within these bounds.
SECONDS = 2.0
FEWEST, MOST = 60, 500  # the rules about the loss need 50 steps
SLOWEST = 0.2  # seconds a step; a slower program is stopped at once
STAGES = 3


def adapt(folder: Path, script: Path, progress: Progress) -> None:
    """`folder` holds all the programs. Code from there is what gets the old import paths."""
    _old_imports(folder)
    _old_names(script.read_text(errors="replace"))
    _stand_in_data(folder)
    _count_fits(progress)
    _count_loops(folder, progress)
    plt.switch_backend("agg")
    plt.pause = plt.savefig = keras.utils.plot_model = lambda *_, **__: None
    keras.utils.set_random_seed(0)


def _old_imports(folder: Path) -> None:
    real = builtins.__import__

    def load(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level or not str((globals or {}).get("__file__")).startswith(str(folder)):
            return real(name, globals, locals, fromlist, level)
        if name.partition(".")[0] in ("seaborn", "IPython", "pydot", "mlflow"):
            return mock.MagicMock()
        if name == "umlaut":  # its programs call their authors' tool
            return mock.Mock(UmlautCallback=lambda *_, **__: keras.callbacks.Callback())
        found = re.fullmatch(r"(tensorflow\.(?:python\.)?)?keras((?:\.\w+)*)", name)
        if not found:
            return real(name, globals, locals, fromlist, level)
        if not fromlist:
            return tf if found[1] else keras
        # What a module such as `keras.layers.core` held is now in its parent.
        return functools.reduce(lambda home, part: getattr(home, part, home), found[2].split(".")[1:], keras)

    builtins.__import__ = load


def _old_names(source: str) -> None:
    time.clock = time.perf_counter
    np.float, np.int = float, int
    tf.set_random_seed = tf.random.set_seed
    keras.utils.np_utils = keras.utils
    keras.constraints.maxnorm = keras.constraints.MaxNorm
    keras.Model.fit_generator = lambda self, generator, **settings: self.fit(generator, **settings)
    # DeepLocalize's programs call their authors' tool, which was pasted into Keras.
    keras.callbacks.DeepLocalize = keras.callbacks.backpropagation = lambda *_, **__: (
        keras.callbacks.Callback()
    )
    for name in ("SGD", "RMSprop", "Adam", "Nadam", "Adagrad", "Adadelta", "Adamax"):
        _rename(getattr(keras.optimizers, name), lr="learning_rate", decay=None)
    # Its rate was 1 when these were written. At today's 0.001 it learns nothing.
    keras.optimizers.Adadelta.__init__ = functools.partialmethod(
        keras.optimizers.Adadelta.__init__, learning_rate=1.0
    )
    # Only where needed, since the wrapper comes between a layer and the line that made it.
    for name in ("Dense", "SimpleRNN", "LSTM"):
        if re.search(rf"(?s){name}\(.*[(,]\s*(init|output_dim) *=", source):
            _rename(getattr(keras.layers, name), init="kernel_initializer", output_dim="units")


def _rename(kind: type, **names: str | None) -> None:
    """An argument whose new name is None is dropped."""
    real = kind.__init__

    @functools.wraps(real)
    def init(self: Any, *args: Any, **given: Any) -> None:
        renamed = {names.get(name, name): value for name, value in given.items()}
        renamed.pop(None, None)
        real(self, *args, **renamed)

    init.__signature__ = inspect.signature(real)  # Keras 3 reads it in a way that ignores `wraps`
    kind.__init__ = init


def _stand_in_data(folder: Path) -> None:
    """Real data in the shapes of `keras.datasets`, which would have to download its own."""
    sets = keras.datasets
    sets.mnist.load_data = sets.fashion_mnist.load_data = lambda *_, **__: (
        _fashion("train"),
        _fashion("t10k"),
    )
    sets.cifar10.load_data = lambda: (_coloured("train", 1), _coloured("t10k", 1))
    sets.cifar100.load_data = lambda *_, **__: (_coloured("train", 10), _coloured("t10k", 10))
    sets.imdb.load_data = functools.partial(_reviews, folder)
    sets.imdb.get_word_index = dict
    sets.boston_housing.load_data = functools.partial(_housing, folder)


def _fashion(part: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header).copy()

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def _coloured(part: str, tints: int) -> tuple[np.ndarray, np.ndarray]:
    """Fashion-MNIST at 32 x 32 x 3. Each garment in each tint is a class."""
    images, labels = (array[:50_000] for array in _fashion(part))
    tint = np.arange(len(labels)) % tints
    colours = np.random.default_rng(0).uniform(0.3, 1, (tints, 3)).astype("f4")
    images = np.pad(images, [(0, 0), (2, 2), (2, 2)])[..., None] * colours[tint, None, None]
    return images.astype(np.uint8), (labels * tints + tint).astype(np.uint8)[:, None]


def _reviews(folder: Path, num_words: int | None = None, **_: Any) -> Any:
    """Pang and Lee's sentences from film reviews, numbered as IMDB's words are: by frequency, from 4."""
    files = [(folder / f"{REVIEWS}.{side}").read_bytes().splitlines() for side in ("neg", "pos")]
    texts = [line.split() for lines in files for line in lines]
    counts = collections.Counter(word for text in texts for word in text)
    known = counts.most_common(num_words and num_words - 4)
    numbers = {word: number for number, (word, _) in enumerate(known, 4)}
    x = np.array([[1, *(numbers.get(word, 2) for word in text)] for text in texts], object)
    return _split(x, np.repeat([0, 1], list(map(len, files))))


def _housing(folder: Path, **_: Any) -> Any:
    table = np.genfromtxt(folder / HOUSING, delimiter=",", skip_header=1)
    return _split(table[:, 1:14], table[:, 14])


def _split(x: np.ndarray, y: np.ndarray) -> Any:
    parts = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) * 4 // 5])
    return tuple((x[part], y[part]) for part in parts)


@dataclass
class Stage:
    """All that `fit` does with one optimizer, or all the steps of the program's own loops."""

    steps: int = 0
    layers: list[str] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    epochs: list[dict[str, float]] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    began: float = 0.0  # CPU time, once the first step had been traced


@dataclass
class Progress:
    """Ends the program after `limits`, the steps of each stage, so that a run is the same on any machine."""

    limits: list[int]
    judge: bool  # whether to measure how well it learned, which capture must not see us do
    stages: dict[Any, Stage] = field(default_factory=dict)
    fitting: bool = False

    def enter(self, key: Any) -> Stage:
        """The stage that the program is about to step in. If no step is left for it, the program ends."""
        if key not in self.stages:
            late = not self.limits and self.stages and time.process_time() > 4 * SECONDS
            if late or len(self.stages) == (len(self.limits) or STAGES):
                raise SystemExit
            self.stages[key] = Stage()
        if self.spent(self.stages[key]):
            raise SystemExit
        return self.stages[key]

    def count(self, stage: Stage) -> None:
        stage.steps += 1
        if stage.steps <= 2:
            stage.began = time.process_time()

    def spent(self, stage: Stage) -> bool:
        place = next(place for place, other in enumerate(self.stages.values()) if other is stage)
        if self.limits:
            return stage.steps >= self.limits[place]
        seconds = time.process_time() - stage.began
        slow = stage.steps > 5 and seconds > SLOWEST * stage.steps
        return slow or stage.steps >= MOST or (stage.steps >= FEWEST and seconds > SECONDS)


def method(name: str) -> Callable[..., Any]:
    """That of `keras.Model`, for a wrapper to call. An inherited one is looked up late, for capture's hooks."""
    if name in vars(keras.Model):
        return getattr(keras.Model, name)

    @functools.wraps(getattr(keras.Model, name))
    def inherited(self: Any, *args: Any, **given: Any) -> Any:
        return getattr(super(keras.Model, self), name)(*args, **given)

    return inherited


def _count_fits(progress: Progress) -> None:
    real = method("fit")

    class Count(keras.callbacks.Callback):
        def __init__(self, stage: Stage) -> None:
            super().__init__()
            self.stage, self.total = stage, 0.0

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            progress.count(self.stage)
            if progress.judge and logs:
                # Keras logs the epoch's mean so far.
                total = float(np.mean(logs.get("loss", next(iter(logs.values()))))) * (batch + 1)
                self.stage.losses.append(total - (self.total if batch else 0))
                self.total = total
            if progress.spent(self.stage):
                self.model.stop_training = True

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            self.stage.epochs.append({name: float(np.mean(value)) for name, value in logs.items()})

    @functools.wraps(real)
    def fit(self: Any, *args: Any, **given: Any) -> Any:
        stage = progress.enter(self.optimizer)
        if "nb_epoch" in given:
            given["epochs"] = given.pop("nb_epoch")
        for name in ("workers", "use_multiprocessing"):
            given.pop(name, None)
        given |= zip(list(inspect.signature(real).parameters)[1:], args, strict=False)
        given |= {"verbose": 0, "callbacks": [*(given.get("callbacks") or []), Count(stage)]}
        _shorten_validation(given)
        progress.fitting = True
        history = real(self, **given)
        progress.fitting = False
        stage.layers = [layer.name for layer in self.layers]
        if progress.judge:
            stage.errors = _errors(self, given)
        if progress.spent(stage) and len(progress.stages) >= len(progress.limits):
            raise SystemExit
        return history

    keras.Model.fit = fit


def _shorten_validation(given: dict[str, Any]) -> None:
    def cut(arrays: Any, start: int, stop: int) -> Any:
        return tf.nest.map_structure(lambda array: array if array is None else array[start:stop], arrays)

    def length(arrays: Any) -> int:
        first = tf.nest.flatten(arrays)[0]
        return len(first) if isinstance(first, np.ndarray) else 0

    batch = given.get("batch_size") or 32
    most = max(1, VALIDATED // batch) * batch
    size, share = length(given.get("x")), given.get("validation_split") or 0
    data = given.get("validation_data")
    if isinstance(data, tf.data.Dataset):
        given["validation_data"] = data.take(4)
    elif data is not None and length(data) > most and not given.get("validation_steps"):
        given["validation_data"] = cut(data, 0, most)
    elif data is None and size * share > most:
        pair, kept = (given["x"], given.get("y")), int(size * (1 - share))
        given["x"], given["y"] = cut(pair, 0, kept)
        given |= {"validation_split": 0.0, "validation_data": cut(pair, kept, kept + most)}


def _errors(model: Any, given: dict[str, Any]) -> dict[str, float]:
    """Errors of the predictions for some training examples, over those of the best constant prediction.

    The loss won't do: it falls under a softmax of one unit, and a fix may change which loss it is.
    """
    x, y = given["x"], given.get("y")
    if y is None or any(tf.nest.is_nested(data) and np.ndim(tf.nest.flatten(data)[0]) for data in (x, y)):
        return {}  # a stream of batches, or several inputs or outputs
    x, y = np.asarray(x), np.asarray(y, "f8")
    batch = given.get("batch_size") or 32
    rows = np.linspace(0, len(y) - 1, min(len(y), max(1, 320 // batch) * batch)).astype(int)
    y, output = y[rows], model.predict(x[rows].astype("f4"), batch_size=batch, verbose=0)
    errors = {}
    if output.size == y.size:
        y = y.reshape(output.shape)
        errors["squared"] = np.mean((output - y) ** 2) / np.mean((y - y.mean(0)) ** 2)
    if (y == y.round()).all():
        if output.size == y.size and not (output.shape[-1] > 1 and (y.sum(-1) == 1).all()):
            guess = output > 0 if getattr(model.loss, "from_logits", False) else output.round()
        else:
            guess, y = output.argmax(-1), y.argmax(-1) if output.size == y.size else y
        if guess.size == y.size:
            commonest = np.unique(y, return_counts=True)[1].max() / y.size
            errors["wrong"] = np.mean(guess.ravel() != y.ravel()) / (1 - commonest)
    return {name: float(error) for name, error in errors.items()}


def _count_loops(folder: Path, progress: Progress) -> None:
    """A step of a hand-written loop is a `train_on_batch`, an eager tape, or a `tf.function` that takes gradients."""

    def in_loop() -> bool:
        frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
        return tf.executing_eagerly() and not progress.fitting and any(str(folder) in file for file in frames)

    def counted(step: Callable[..., Any]) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(step)
        def take(*args: Any, **given: Any) -> Any:
            if not in_loop():
                return step(*args, **given)
            stage = progress.enter(None)
            result = step(*args, **given)
            progress.count(stage)
            if progress.judge and result is not None and not isinstance(result, tf.GradientTape):
                stage.losses.append(float(np.mean(tf.nest.flatten(result)[0])))
            return result

        return take

    def function(func: Any = None, **settings: Any) -> Any:
        if func is None:
            return functools.partial(function, **settings)
        ours = inspect.isfunction(func) and str(folder) in func.__code__.co_filename
        compiled = real_function(func, **settings)
        return counted(compiled) if ours and "gradient" in func.__code__.co_names else compiled

    def gradient(tape: Any, target: Any, *args: Any, **given: Any) -> Any:
        if in_loop():
            progress.stages[None].losses.append(float(np.mean(target)))
        return real_gradient(tape, target, *args, **given)

    real_function, real_gradient = tf.function, tf.GradientTape.gradient
    tf.function = function
    tf.GradientTape.__enter__ = counted(tf.GradientTape.__enter__)
    keras.Model.train_on_batch = counted(method("train_on_batch"))
    if progress.judge:
        tf.GradientTape.gradient = gradient
