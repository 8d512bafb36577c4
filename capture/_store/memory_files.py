"""A run's files in this process's memory."""

from __future__ import annotations

import secrets
import weakref

import obstore.store

from capture._store.object_files import ObjectFiles

SCHEME = "memory://"

_all: weakref.WeakValueDictionary[str, MemoryFiles] = weakref.WeakValueDictionary()
_named: list[MemoryFiles] = []


class MemoryFiles(ObjectFiles):
    def __init__(self, path: str) -> None:
        self.path, self._store, self._endpoint, self._pauses = path, obstore.store.MemoryStore(), None, ()
        self._patience, self._has_answered = 0, True

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError(
            f"{self.path} is in this process's memory, so no other can use it. Record to a folder."
        )

    def create(self) -> None:
        if not self.path.startswith(f"{SCHEME}~") and self not in _named:
            _named.append(self)

    def is_file(self) -> bool:
        return False


def memory_files(path: str) -> MemoryFiles:
    """A run with a name lasts as long as the process. One with none lasts while its session or a `Run` of it does."""
    name = path[len(SCHEME) :].strip("/") or f"~{secrets.token_hex(4)}"
    return _all.setdefault(name, MemoryFiles(SCHEME + name))
