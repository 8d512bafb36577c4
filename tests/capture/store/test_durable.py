"""`durable=True`: the power is cut after each write and sync in turn, and what was not synced is thrown away."""

import os
import stat
from pathlib import Path

import pytest
from growing import blocks_of, true_steps
from private import replace
from synthetic import writing

import capture


class Disk:
    """Follows what is sure to be on the disk below a folder. Files and folders are known by their inodes."""

    def __init__(self, top, monkeypatch):
        self.top, self.flushed = top, 0
        #: What a power cut may leave, and how many steps had been flushed by then.
        self.images = {}
        self._synced, self._held = {}, {}
        for name in ("fsync", "writev", "replace", "link", "unlink", "mkdir", "rmdir"):
            monkeypatch.setattr(os, name, self._followed(name, getattr(os, name)))

    def _followed(self, name, function):
        def call(*args, **kwargs):
            result = None if name == "fsync" else function(*args, **kwargs)
            if name == "fsync":
                self._sync(args[0])
            self.cut()
            return result

        return call

    def cut(self):
        # A file system may also have stored the names that it was not asked to sync, and none of the contents.
        for names in (lambda inode, _: self._synced.get(inode, {}), lambda _, path: self._entries(path)):
            self.images[tuple(self._files(self.top.stat().st_ino, self.top, names))] = self.flushed

    def _sync(self, descriptor):
        found, path = os.fstat(descriptor), Path(f"/proc/self/fd/{descriptor}")
        self._synced[found.st_ino] = self._entries(path) if stat.S_ISDIR(found.st_mode) else path.read_bytes()

    def _entries(self, folder):
        entries = {entry.name: (entry.inode(), entry.is_dir()) for entry in os.scandir(folder)}
        for name, (inode, _) in entries.items():
            if inode not in self._held:  # so that no other file gets its number
                self._held[inode] = os.open(folder / name, os.O_RDONLY)
        return entries

    def _files(self, inode, folder, names):
        for name, (inner, is_folder) in sorted(names(inode, folder).items()):
            if is_folder:
                yield from self._files(inner, folder / name, names)
            elif not name.startswith(".writing-"):
                yield (folder / name).relative_to(self.top), self._synced.get(inner, b"")

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)


def survivors(tmp_path, steps, **options):
    """For each power cut, the steps that had been flushed and those that the run then holds."""
    (top := tmp_path / "disk").mkdir()
    with pytest.MonkeyPatch.context() as monkeypatch:
        replace(monkeypatch, SEAL_COMMITS=2, MERGED_FILES=2)
        disk = Disk(top, monkeypatch)
        with writing(top / "runs" / "a", **options) as run:
            for step in range(steps):
                run.transport.send(blocks_of(step))
                run.flush()
                disk.flushed = step + 1
                disk.cut()
    disk.close()
    for number, (image, flushed) in enumerate(disk.images.items()):
        for name, content in image:
            (tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / str(number) / name).write_bytes(content)
        path = tmp_path / str(number) / "runs" / "a"
        yield flushed, true_steps(capture.open(path)) if (path / "zarr.json").exists() else 0


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it reads open files through /proc")
@pytest.mark.parametrize(
    ("steps", "options"), [(4, {}), pytest.param(10, {"max_size": 250_000}, marks=pytest.mark.slow)], ids=str
)
def test_what_was_flushed_survives_every_cut(tmp_path, steps, options):
    found = list(survivors(tmp_path, steps, durable=True, **options))
    assert all(held >= flushed for flushed, held in found)
    assert {flushed for flushed, _ in found} == set(range(steps + 1))


def test_it_does_not_without_the_option(tmp_path):
    assert next(survivors(tmp_path, 2)) == (2, 0)
