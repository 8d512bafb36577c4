"""A session's options, and the checks of their values.

Each keyword is declared once, in a `TypedDict` that pairs its type with the function that checks it. `spec` declares
a tap's keywords in the same way, and `sampling` says what the options that pick steps mean.
"""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import functools
import math
import numbers
import os
import re
import uuid
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, get_args, get_type_hints

import numpy as np

from capture._core.record import HIDDEN, MODES
from capture._core.sampling import Every, Sampling, as_every, as_modes, as_steps, whole
from capture._core.text import name_of, path_text, without_secrets


@dataclass(frozen=True)
class Selector:
    """One glob, regex, class or function. `matches` takes a name and the thing so named."""

    text: str
    matches: Callable[[str, Any], bool]


def selectors(option: str, given: Any, *, objects: bool = False) -> tuple[Selector, ...]:
    """One `Selector` for each item of `given`. With `objects`, classes and functions of the thing count too."""
    if isinstance(given, str):
        # A name that holds `[` or `*` also selects itself.
        return (Selector(given, lambda name, _: name == given or fnmatch.fnmatchcase(name, given)),)
    if isinstance(given, re.Pattern) and isinstance(given.pattern, str):
        return (Selector(given.pattern, lambda name, _: given.search(name) is not None),)
    if objects and isinstance(given, type):
        return (Selector(given.__name__, lambda _, thing: isinstance(thing, given)),)
    if objects and hasattr(given, "trainable_weights"):
        return (Selector(given.name, lambda _, thing: thing is given),)
    if objects and callable(given):
        return (Selector(name_of(given), lambda _, thing: bool(given(thing))),)
    if isinstance(given, list | tuple | set | frozenset):
        return tuple(one for item in given for one in selectors(option, item, objects=objects))
    kinds = "a glob, a compiled regex" + (
        ", a layer, a layer class, a function of a layer" if objects else ""
    )
    raise TypeError(f"`{option}` must be {kinds} or a list of them, not {given!r}.")


SMALLEST_BUFFER = 1 << 10
LARGEST_BUFFER = 4 << 30  # sizes on the device are 32-bit counts of words

SMALLEST_RUN = 1_000_000

Keep = Literal["values", "stats", "fingerprint"]

_UNITS = {"": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("i", 1024))
}


@dataclass(frozen=True)
class Options:
    """The checked keywords of `capture.session`, with their defaults."""

    every: Every = 1
    steps: Container[int] | None = None
    modes: frozenset[str] = frozenset(MODES)
    include: tuple[Selector, ...] | None = None
    exclude: tuple[Selector, ...] = ()
    keep: Keep = "values"
    values_every: Every | None = None
    histogram: bool = False
    examples: int | None = None
    via: Literal["auto", "local", "ray"] = "auto"
    buffer: int | None = None  # None: "auto"
    if_exists: Literal["error", "resume", "overwrite"] = "error"
    start_step: int | None = None
    flush_every: float = 5.0
    stall_timeout: float = 300.0
    on_error: Literal["warn", "raise"] = "warn"
    on_nonfinite: Literal["warn", "raise", "ignore"] = "warn"
    allow_nonfinite: tuple[Selector, ...] = ()
    flight: int | None = None
    replay: bool | Container[int] = False
    checks: Any = None
    on_finding: Literal["warn", "raise"] = "warn"
    compression: Literal["zstd", "lz4"] | None = None
    max_size: int | None = None
    durable: bool = False
    tensorboard: str | None = None
    storage_options: Mapping[str, Any] | None = None
    worker: int | None = None
    workers: int | None = None
    job: str | None = None

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.every, self.steps, self.modes, self.values_every, self.replay is not False)

    def wants(self, name: str) -> bool:
        """Whether `include` and `exclude` let a tap of this name be recorded."""
        if name.startswith(HIDDEN):
            return self.replay is not False
        included = self.include is None or any(s.matches(name, None) for s in self.include)
        return included and not any(s.matches(name, None) for s in self.exclude)

    def describe(self) -> dict[str, Any]:
        """The options as JSON, without the credentials that `storage_options` or a user's function may hold."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "storage_options"]
        return {name: _json(getattr(self, name)) for name in names}


def disabled() -> bool:
    """Whether `CAPTURE_DISABLE` turns everything off."""
    return os.environ.get("CAPTURE_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


def parse(given: Mapping[str, Any]) -> Options:
    """The options of `capture.session`. `None` always means the default."""
    options = Options(**check(given, SessionOptions, "capture.session"))
    worker, workers = options.worker, options.workers
    if (worker is None) != (workers is None) or (worker or 0) >= (workers or 1):
        raise ValueError(
            f"worker={options.worker} and workers={options.workers} don't fit together. Give both, with "
            "0 <= worker < workers, or neither, to take them from TF_CONFIG."
        )
    return options


@functools.cache
def _parsers(keywords: type) -> dict[str, Callable[[str, Any], Any]]:
    return {
        name: hint.__metadata__[0] for name, hint in get_type_hints(keywords, include_extras=True).items()
    }


def check(given: Mapping[str, Any], keywords: type, owner: str) -> dict[str, Any]:
    """Each option that is not `None`, through the function that the `TypedDict` of keywords has for it."""
    parsers = _parsers(keywords)
    for name in given.keys() - parsers.keys():
        close = difflib.get_close_matches(name, parsers, 1)
        hint = f"Did you mean `{close[0]}`?" if close else f"Its options are {', '.join(parsers)}."
        raise TypeError(f"{owner} has no option `{name}`. {hint}")
    return {name: parsers[name](name, value) for name, value in given.items() if value is not None}


def one_of(*choices: str) -> Callable[[str, Any], str]:
    def parser(option: str, given: Any) -> str:
        if not isinstance(given, str) or given not in choices:
            raise ValueError(f"`{option}` is {given!r}. Choose from {', '.join(map(repr, choices))}.")
        return given

    return parser


def flag(option: str, given: Any) -> bool:
    if isinstance(given, str) or given not in (True, False):
        raise TypeError(f"`{option}` must be True or False, not {given!r}.")
    return bool(given)


def count(option: str, given: Any) -> int:
    return whole(option, given, least=1)


def _index(option: str, given: Any) -> int:
    return whole(option, given, least=0)


def _seconds(option: str, given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(f"`{option}` must be a number of seconds, not {given!r}.")
    if not 0 < float(given) < math.inf:
        raise ValueError(f"`{option}` is {given}. Give a finite number of seconds above 0.")
    return min(float(given), 365 * 86400.0)  # longer waits overflow the platform's timers


def _bytes(option: str, given: Any, choices: str) -> int:
    if isinstance(given, float | np.floating) and math.isfinite(given):  # such as 50e9, or 0.8 * free
        given = int(given)
    if not isinstance(given, str):
        return _index(option, given)
    match = re.fullmatch(
        r"\s*((?:\d{1,20}(?:\.\d*)?|\.\d+)(?:e\+?\d\d?)?)\s*([kmgt]i?)?(?:b|bytes)?\s*", given.lower()
    )
    if match is None:
        raise ValueError(f"`{option}` is {given!r}. Give {choices}.")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def _max_size(option: str, given: Any) -> int:
    size = _bytes(option, given, 'a number of bytes, or a size like "50GB"')
    if size < SMALLEST_RUN:
        raise ValueError(f'`{option}` is {given!r}, or {size} bytes. Give "1MB" or more, such as "50GB".')
    return size


def _folder(option: str, given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"`{option}` must be the path of a folder, not {given!r}.")
    text = path_text(given)
    if not text.strip() or "\0" in text or "://" in text:
        raise ValueError(
            f"`{option}` is {without_secrets(text)!r}. Name a folder on this machine, such as 'logs/a'."
        )
    folder = Path(text).expanduser().absolute()
    if not next(place for place in (folder, *folder.parents) if place.exists()).is_dir():
        raise ValueError(f"`{option}` is {text!r}, which is a file or lies below one. Name a folder.")
    return str(folder)


def _size(option: str, given: Any) -> int | None:
    if isinstance(given, str) and given.strip().lower() == "auto":
        return None
    size = _bytes(option, given, '"auto", a number of bytes, or a size like "256MiB"')
    if not SMALLEST_BUFFER <= size <= LARGEST_BUFFER:
        raise ValueError(f'`{option}` is {given!r}, or {size} bytes. Give a size from "1KiB" to "4GiB".')
    return size


def _replay(option: str, given: Any) -> bool | Container[int]:
    return bool(given) if isinstance(given, bool | np.bool_) else as_steps(option, given)


def _mapping(option: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"`{option}` must be a dict, not a {type(given).__name__}.")
    return given


def _checks(option: str, given: Any) -> Any:
    """`analysis` knows the rules, and refuses bad ones. It reads them twice, which an iterator would not survive."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return (tuple(given) if several else given) or None


def _job(option: str, given: Any) -> str:
    if not isinstance(given, str | numbers.Real | uuid.UUID | os.PathLike):
        raise TypeError(
            f"`{option}` must be text that the job's workers share, not a {type(given).__name__}."
        )
    return without_secrets(str(given))


def _json(value: Any) -> Any:
    """Of a user's function or object, only the name is kept."""
    if isinstance(value, tuple | list):
        return [_json(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(value) if len(value) <= 1000 else f"{len(value)} steps"
    if isinstance(value, Selector):
        return value.text
    if isinstance(value, str | int | float | None):
        return value
    return repr(value) if isinstance(value, range | Every) else name_of(value)


#: A glob such as `"block_*"`, a compiled regex, or a list of them.
Names = str | re.Pattern[str] | Collection[str | re.Pattern[str]]


class RunOptions(TypedDict, total=False):
    """The keywords of `capture.launch` and `capture.session`, each with the function that checks it."""

    every: Annotated[Every | None, as_every]
    steps: Annotated[int | Collection[int] | None, as_steps]
    modes: Annotated[str | Collection[str] | None, as_modes]
    include: Annotated[Names | None, selectors]
    exclude: Annotated[Names | None, selectors]
    keep: Annotated[Keep | None, one_of(*get_args(Keep))]
    values_every: Annotated[Every | None, as_every]
    histogram: Annotated[bool | None, flag]
    examples: Annotated[int | None, count]
    via: Annotated[Literal["auto", "local", "ray"] | None, one_of("auto", "local", "ray")]
    buffer: Annotated[int | str | None, _size]
    if_exists: Annotated[
        Literal["error", "resume", "overwrite"] | None, one_of("error", "resume", "overwrite")
    ]
    start_step: Annotated[int | None, _index]
    flush_every: Annotated[float | None, _seconds]
    stall_timeout: Annotated[float | None, _seconds]
    on_error: Annotated[Literal["warn", "raise"] | None, one_of("warn", "raise")]
    on_nonfinite: Annotated[Literal["warn", "raise", "ignore"] | None, one_of("warn", "raise", "ignore")]
    allow_nonfinite: Annotated[Names | None, selectors]
    flight: Annotated[int | None, count]
    replay: Annotated[bool | int | Collection[int] | None, _replay]
    checks: Annotated[object, _checks]
    on_finding: Annotated[Literal["warn", "raise"] | None, one_of("warn", "raise")]
    compression: Annotated[Literal["zstd", "lz4"] | None, one_of("zstd", "lz4")]
    max_size: Annotated[int | float | str | None, _max_size]
    durable: Annotated[bool | None, flag]
    tensorboard: Annotated[str | os.PathLike[str] | None, _folder]
    storage_options: Annotated[Mapping[str, Any] | None, _mapping]


class SessionOptions(RunOptions, total=False):
    """With those that `capture.launch` sets itself."""

    worker: Annotated[int | None, _index]
    workers: Annotated[int | None, count]
    job: Annotated[str | None, _job]
