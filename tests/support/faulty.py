"""A run's files that fail or hang on demand."""

import threading

from capture._core.errors import StoreError
from capture._store import rendezvous
from capture._store.location import open_files
from capture._transport.protocol import Destination


def new_run(path):
    """The files of a run that has begun, with one worker and no writer."""
    files = open_files(path)
    rendezvous.begin(files, Destination(path))
    return files


class FaultyFiles:
    def __init__(self, files):
        self._files = files
        self.fail_after = None  # this many more files are written, and then one fails
        self.landing = False  # whether the one that fails is written all the same, as after a timeout
        self.answering = threading.Event()
        self.answering.set()

    def __getattr__(self, name):
        return getattr(self._files, name)

    def write(self, key, data, **options):
        self._attempt(lambda: self._files.write(key, data, **options))

    def write_all(self, writes):
        for write in writes:
            self._attempt(lambda write=write: self._files.write_all([write]))

    def _attempt(self, write):
        self.answering.wait()
        if self.fail_after == 0:
            self.fail_after = None
            if self.landing:
                write()
            raise StoreError("The store failed.")
        if self.fail_after is not None:
            self.fail_after -= 1
        write()
