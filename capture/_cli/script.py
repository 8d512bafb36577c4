"""`capture run`: an unmodified script inside a session.

The script runs in this process, as Python would run it. The session opens once the script has imported TensorFlow
or Keras.
"""

from __future__ import annotations

import argparse
import builtins
import contextlib
import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING, Any

import capture
from capture._cli import arguments
from capture._cli.printing import OK, TROUBLE, complain, counted, paragraph, printable
from capture._core import options as _options
from capture._core.text import size_text
from capture._hooks.attributes import Hooks
from capture._hooks.features import when_imported
from capture._runtime import backend

if TYPE_CHECKING:
    from capture._cli.arguments import Commands
    from capture._replay.keeper import StepKeeper
    from capture._session.session import Session


def _schedule(text: str) -> Any:
    try:
        return capture.log_spaced(int(text[4:] or 10)) if text.partition(":")[0] == "log" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of steps, `log`, or log:PER_DECADE"
        ) from None


_PATIENCE = 60.0  # seconds

_GLOBS: dict[str, Any] = {"action": "append", "metavar": "GLOB"}
_WORDS: dict[str, Any] = {"action": "extend", "type": arguments.words, "metavar": "A,B"}
_COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
_SECONDS: dict[str, Any] = {"type": float, "metavar": "SECONDS"}

#: The session checks the values, and has the defaults.
_SESSION_FLAGS: dict[str, dict[str, Any]] = {
    "every": {
        "type": _schedule,
        "metavar": "N",
        "help": "record every Nth step; log:N for N steps per decade",
    },
    "steps": {"type": arguments.steps, "help": "record only these: 7, 1,5,9 or START:STOP[:STRIDE]"},
    "modes": {**_WORDS, "help": "any of train, eval, predict and other"},
    "include": {**_GLOBS, "help": "record only taps with these names"},
    "exclude": {**_GLOBS, "help": "leave out taps with these names"},
    "keep": {
        "choices": ("values", "stats", "fingerprint"),
        "help": "keep values, or only their statistics or a digest of their bits",
    },
    "values_every": {
        "type": _schedule,
        "metavar": "N",
        "help": "with --keep stats, keep these steps' values too",
    },
    "histogram": {"action": "store_const", "const": True, "help": "with --keep stats, keep histograms too"},
    "examples": {**_COUNT, "help": "keep only the first N examples of each value"},
    "via": {"choices": ("auto", "local", "ray"), "help": "write from a thread, or through Ray actors"},
    "buffer": {"metavar": "SIZE", "help": "what a compiled step may record on each replica, such as 256MiB"},
    "if_exists": {"choices": ("error", "resume", "overwrite"), "help": "what to do if the run exists"},
    "start_step": {**_COUNT, "help": "the number of the first training step"},
    "flush_every": {**_SECONDS, "help": "how soon a finished step can be read"},
    "stall_timeout": {**_SECONDS, "help": "how long training waits for a stuck store"},
    "on_error": {"choices": ("warn", "raise"), "help": "what to do when records are lost"},
    "on_nonfinite": {"choices": ("warn", "raise", "ignore"), "help": "what to do at the first NaN or Inf"},
    "allow_nonfinite": {**_GLOBS, "help": "taps that hold NaN or Inf on purpose"},
    "flight": {**_COUNT, "help": "hold the last N steps, and write them only when something goes wrong"},
    "replay": {
        "action": argparse.BooleanOptionalAction,
        "help": "keep the first step that goes wrong, and explain it; on unless --what or --keep is given",
    },
    "compression": {"choices": ("zstd", "lz4"), "help": "compress the stored values"},
    "max_size": {"metavar": "SIZE", "help": "past this size, such as 50GB, the oldest values give way"},
    "durable": {"action": "store_const", "const": True, "help": "sync to the disk, to survive a power cut"},
    "tensorboard": {"metavar": "FOLDER", "help": "write scalars and histograms there while training runs"},
    "checks": {**_WORDS, "help": "rules to check during training, or `all`"},
    "on_finding": {"choices": ("warn", "raise"), "help": "what to do when a check finds a fault"},
}
_WATCH_FLAGS: dict[str, dict[str, Any]] = {
    "layers": {**_GLOBS, "help": "paths of the layers to watch; all by default"},
    "what": {
        **_WORDS,
        "help": "any of health (the default), output (the default with --keep), input, preactivation, "
        "output_grad, weight, weight_grad, update, slot, state, attention, batch, id and logs",
    },
}


def add_commands(commands: Commands) -> None:
    parser = arguments.add_command(commands, run)
    parser.usage = "%(prog)s [-o RUN] [options] SCRIPT [its arguments]"
    parser.add_argument(
        "-o", "--output", metavar="RUN", help="where to record; a new folder in captures/ by default"
    )
    for title, flags in (("what to watch", _WATCH_FLAGS), ("the session", _SESSION_FLAGS)):
        group = parser.add_argument_group(title)
        for name, settings in flags.items():
            group.add_argument(f"--{name.replace('_', '-')}", **settings)
    parser.add_argument("--no-watch", action="store_true", help="record only the script's own taps")
    # One argument for both: argparse would take a `--` that follows a positional of its own.
    parser.add_argument(
        "argv", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="a Python file, and its arguments"
    )


def run(options: argparse.Namespace) -> int:
    """Run a script, watch the models that it trains, and tell whether they train well.

    The script gets all arguments that follow its name, and its exit status is this command's.
    """
    argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
    if not argv:
        complain("Name the script to run: capture run [options] train.py [its arguments]")
        return TROUBLE
    script = os.path.abspath(argv[0])
    try:
        source = Path(script).read_bytes()
    except OSError as error:
        complain(
            f"Can't read the script {argv[0]}: {error.strerror}. Give a Python file, with no `python` "
            "before it."
        )
        return TROUBLE
    try:
        return _record(options, argv, compile(source, script, "exec", dont_inherit=True))
    except BaseException:
        _hide_our_frames()
        raise


def _record(options: argparse.Namespace, argv: list[str], code: types.CodeType) -> int:
    """Runs the script as `__main__`, and opens the session as soon as the script has imported its framework."""
    settings: dict[str, Any] = arguments.given(options, *_SESSION_FLAGS) | {
        "storage_options": arguments.storage_options(options)
    }
    watched: dict[str, Any] = arguments.given(options, *_WATCH_FLAGS)
    asked_for_replay = settings.get("replay", False)
    if not (options.no_watch or options.what or options.keep):
        watched["what"] = ["health"]
        settings.setdefault("replay", True)
    judges = "health" in watched.get("what", ()) and not options.no_watch
    with _refusing(options):
        _options.parse(settings)
    sys.argv = argv
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(code.co_filename))

    def open_session() -> None:
        recorder, opened = None, False

        def conclude(kind: type[BaseException] | None, *_: object) -> None:
            if opened:
                if kind is not KeyboardInterrupt:
                    _explain(session, recorder, settings, quiet=judges and not asked_for_replay)
                if judges:
                    _print_verdict(session, settings["storage_options"])
                print_summary(session, settings["storage_options"])

        with _refusing(options):
            watching = None if options.no_watch else _watcher(watched)
            session = capture.session(options.output, **settings)
            stack.push(conclude)
            stack.enter_context(session)
            opened = not _options.disabled()
            recorder = session._recording and session._recording.replay
            if session._recording and recorder and not asked_for_replay:  # an eager script is then no mistake
                session._recording.expected.reporters.remove(recorder.silences)
            if watching is not None:
                watching()
        if not _options.disabled():
            timer = threading.Timer(_PATIENCE, _warn_if_empty, [session, asked_for_replay])
            timer.daemon = True
            stack.callback(timer.cancel)
            timer.start()
            print(f"capture: recording to {printable(str(session.path))}", file=sys.stderr)

    with contextlib.ExitStack() as stack, Hooks() as hooks:
        imported = _once_framework_is_imported(open_session, hooks)
        exec(code, vars(_main_module(code.co_filename)))
    if not imported:
        hint = " For JAX with no Keras, set KERAS_BACKEND=jax." * ("jax" in sys.modules)
        complain(f"The script never imported TensorFlow or Keras, so nothing was recorded.{hint}", "warning")
    return OK


def _warn_if_empty(session: Session, for_replay: bool) -> None:
    recording = session._recording
    if recording is not None and not for_replay and not recording.expected.any_offered:
        complain(
            f"Nothing has been recorded in {_PATIENCE:.0f} s, because no Keras model has been trained and no tap "
            "reached. For other code, add capture.watch or capture.tap to the script.",
            "warning",
        )


def _explain(session: Session, recorder: StepKeeper | None, settings: dict[str, Any], *, quiet: bool) -> None:
    """Once the session has closed. Whatever goes wrong here, the script's own result stands.

    It is `quiet` if a verdict follows, which has the cause.
    """
    if recorder is None or (compiled := recorder.to_explain()) is None:
        return
    from capture._store.location import open_files
    from capture._store.replay import write_cause

    try:
        run = capture.open(str(session.path), storage_options=settings["storage_options"])
        if recorder.context.workers > 1:
            raise ValueError("its job has several workers. Call capture.explain in one process.")
        print("capture: running the step that was kept again, to explain it", file=sys.stderr)
        with recorder.compiles.as_it_ran(compiled) as target:
            cause = capture.explain(run, target)
        if cause is not None:
            write_cause(open_files(run.path, settings["storage_options"]), cause)
    except Exception as error:
        complain(f"The step that went wrong could not be explained: {error}", "warning")
    else:
        said = cause or "No bad value reached the loss or a variable in the step that was kept."
        if not quiet:
            print("capture:", *map(printable, str(said).splitlines()), sep="\n", file=sys.stderr)


def _print_verdict(session: Session, storage_options: Mapping[str, Any] | None) -> None:
    """Whatever goes wrong here, the script's own result stands."""
    from capture._analysis.checks import verdict

    try:
        run = capture.open(str(session.path), storage_options=storage_options)
        lines = list(verdict.lines(capture.check(run))) if run.taps or run.models else []
    except Exception as error:
        complain(f"The run could not be checked: {error}", "warning")
        return
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()  # so that the verdict comes last where both streams go to one file
    for line in lines:
        paragraph(line, sys.stderr)


def _watcher(settings: dict[str, Any]) -> Callable[[], object]:
    """Bad flags are refused here, before the session makes a run that would be in the way of the next try."""
    from capture._keras.plan import parse_request
    from capture._keras.watch import watch_fitted

    parse_request(settings.get("layers", "*"), settings.get("what", "output"), "", {})
    return lambda: watch_fitted(**settings)


def _once_framework_is_imported(act: Callable[[], None], hooks: Hooks) -> set[str]:
    """Scripts set KERAS_BACKEND, TF_CONFIG and the like before they import it, so we wait.

    Returns a set that gets the frameworks' names as they are imported.
    """
    # These import each other. We act when the outermost is whole.
    frameworks, imported = ("jax", "keras", "tensorflow"), set[str]()
    unfinished = {*frameworks, "tf_keras", *backend.MODULES.values(), *capture._HOMES.values()}

    def finished(name: str) -> None:
        if name in unfinished:
            unfinished.remove(name)
            # A script may choose Keras's back end after it has imported JAX.
            if name in frameworks and (name != "jax" or os.environ.get("KERAS_BACKEND") == "jax"):
                imported.add(name)
            if imported and unfinished.isdisjoint(sys.modules):
                hooks.restore()
                unfinished.clear()
                act()

    for name in sorted(unfinished):
        if name in unfinished:  # or the session is open already
            when_imported(name, functools.partial(finished, name), hooks)
    return imported


@contextlib.contextmanager
def _refusing(options: argparse.Namespace) -> Iterator[None]:
    """Ends the command on a mistake in its flags, in a way that the script's `except` clauses let through."""
    try:
        yield
    except (capture.CaptureError, OSError, ValueError, TypeError, ImportError) as error:
        if options.traceback:
            raise
        complain(error)
        raise SystemExit(TROUBLE) from None


def _main_module(path: str) -> types.ModuleType:
    """Unlike `runpy`'s, it stays `__main__` for the threads and exit handlers that outlive the script."""
    module = types.ModuleType("__main__")
    vars(module).update(__file__=path, __cached__=None, __builtins__=builtins, __annotations__={})
    module.__loader__ = SourceFileLoader("__main__", path)
    sys.modules["__main__"] = module
    return module


def _hide_our_frames() -> None:
    """Leaves the exception to Python, which exits as it would have. The traceback starts in the script."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, trace: types.TracebackType | None) -> None:
        entry = trace
        while entry is not None:
            if entry.tb_frame.f_code.co_filename == __file__:
                trace = entry.tb_next
            entry = entry.tb_next
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = show


def print_summary(session: Session, storage_options: Mapping[str, Any] | None) -> None:
    """The command's last line, once the session has closed. Whatever goes wrong, the script's own result stands."""
    from capture._store.layout import bytes_in

    try:
        run = capture.open(str(session.path), attempt="all", storage_options=storage_options)
        records = sum(map(len, run.scan(columns=["step"])))
        size = bytes_in(run._catalog.files)
    except OSError as error:
        complain(error, "warning")
        return
    # A store that refused the records may have refused their count too.
    dropped = max(sum(run.dropped.values()), sum(session.dropped.values()))
    losses = f"{counted(dropped, 'record')} dropped" if dropped else "nothing dropped"
    if values := sum(run.dropped_values.values()):
        losses = f"{counted(values, 'value')} and {counted(dropped, 'record')} dropped"
    line = f"capture: {counted(records, 'record')}, {size_text(size)}, {losses}: {printable(run.path)}"
    print(line, file=sys.stderr)
