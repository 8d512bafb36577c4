"""Which files a run should have, and which of them are missing.

Each worker's status lists its commits. The root lists the statuses, and the commits of earlier attempts. Format 1 has
no such lists, so they are inferred from the files that are left.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from capture._core.errors import StoreError
from capture._store import index, layout, replay, workers
from capture._store.files import Files
from capture._store.index import Commits, IndexFile, absent_commits, all_commits, commits_in, parse_commits
from capture._store.workers import Status, WorkerKey

_NAMED = 5
_LISTINGS = 4


@dataclass(frozen=True)
class Manifest:
    """A list of files: those that a run should have, or those that it lacks."""

    workers: frozenset[WorkerKey]
    commits: Commits
    kept: tuple[str, ...] = ()  # files of the steps that were kept for replay

    def __bool__(self) -> bool:
        return bool(self.workers or self.commits or self.kept)


class Inventory:
    """What a run held at one moment: its own files, and none that an overwritten job has left.

    Args:
        earlier: spares reading again the statuses that had ended by then.
        tolerant: passes over a status that can't be read.
    """

    def __init__(self, files: Files, earlier: Inventory | None = None, *, tolerant: bool = False) -> None:
        self.files = files
        # A file is listed only once it is written. So lists are read first, and a live run misses nothing.
        root = layout.require_root(files)
        self.run_id, self._legacy = layout.run_id(root), root["format"] == 1
        self._listed = _parse(files, root)
        traces = _traces(files) if self._legacy else {}
        ended = earlier.statuses if earlier and earlier.run_id == self.run_id else []
        entered, statuses = self._read_statuses([s for s in ended if s.state != "open"], tolerant)
        self.statuses: list[Status] = statuses
        #: For each writer, its last commit.
        self.last_commits = {file.writer: file.last for file in self.list_files()[0]}
        # Only a second listing is sure to show every file that is older than one that the first showed.
        self.index_files = self.list_again()

        held = commits_in(self.index_files)
        listed = [self._listed.commits, *(status.commits for status in self.statuses)]
        expected = self._listed.workers
        if self._legacy:
            expected = _expected_workers(self.statuses, [*traces, *held])
            listed = [_expected_commits(self.statuses, traces, self.index_files)]
        self.manifest = Manifest(expected | entered, all_commits(held, *listed))
        # A run that is being followed would pay for this at each refresh.
        keeps = self.closed and any((status.options or {}).get("replay") for status in self.statuses)
        kept = tuple(replay.missing_files(files)) if keeps else ()
        self.missing = Manifest(expected - entered, absent_commits(self.manifest.commits, held), kept)

    @property
    def attempts(self) -> int:
        numbers = [attempt for attempt, _ in self.manifest.workers]
        return max([*numbers, *map(layout.attempt_of, self.manifest.commits)], default=-1) + 1

    @property
    def latest(self) -> list[Status]:
        """The statuses of the latest attempt."""
        latest = self.attempts - 1
        return [status for status in self.statuses if status.attempt == latest]

    @property
    def closed(self) -> bool:
        ended = sum(status.state != "open" for status in self.latest)
        return ended >= max((status.workers for status in self.latest), default=1)

    def list_files(self) -> tuple[list[index.IndexFile], list[index.IndexFile]]:
        """As `index.list_files`, of this run's writers."""
        current, replaced = (
            [file for file in found if self._owns(file.writer)] for found in index.list_files(self.files)
        )
        return current, replaced

    def list_again(self) -> list[index.IndexFile]:
        """The files that now hold the commits that existed when the inventory was taken."""
        found: list[index.IndexFile] = []
        for _ in range(_LISTINGS):
            earlier = found
            found = [
                file for file in self.list_files()[0] if file.first <= self.last_commits.get(file.writer, -1)
            ]
            # A listing that runs across a merge may show neither the new file nor the old ones.
            ends = {writer: [(0, last)] for writer, last in self.last_commits.items()}
            if found == earlier or not absent_commits(ends, commits_in(found)):
                break
        return found

    def attempts_with_missing_records(self) -> set[int]:
        """A worker whose status is gone counts too, unless some of its index is there."""
        indexed = {layout.worker_of(writer) for writer in self.last_commits}
        silent = self.missing.workers - indexed
        return {*map(layout.attempt_of, self.missing.commits), *(attempt for attempt, _ in silent)}

    def missing_files(self) -> list[str]:
        """In words, since a commit may have been in a live file or in an index file."""
        names = [workers.status_key(*key) for key in sorted(self.missing.workers)]
        for writer, ranges in self.missing.commits.items():
            for first, last in ranges:
                which = f"commit {first}" if first == last else f"commits {first} to {last}"
                names.append(f"{which} in index/{writer}/ or live/{writer}/")
        return [*names, *self.missing.kept]

    def describe_missing(self) -> str:
        names = self.missing_files()
        more = f"; and {len(names) - _NAMED} more" * (len(names) > _NAMED)
        return f"Files of the run at {self.files.path} are missing: {'; '.join(names[:_NAMED])}{more}."

    def _owns(self, writer: str) -> bool:
        return self._legacy or layout.writes_to(writer, self.run_id) or writer in self._listed.commits

    def _read_statuses(
        self, ended: Sequence[Status], tolerant: bool
    ) -> tuple[frozenset[WorkerKey], list[Status]]:
        known = {(status.attempt, status.worker): status for status in ended}
        entered, statuses = workers.entered(self.files), []
        for key in list(entered):
            with contextlib.suppress(*[StoreError] * tolerant):
                status = known.get(key) or workers.read_status(self.files, *key)
                of_format_1 = status.run_id is None and (self._legacy or key in self._listed.workers)
                if of_format_1 or status.run_id == self.run_id:
                    statuses.append(status)
                else:
                    entered.remove(key)
        return frozenset(entered), statuses


def extend(files: Files, run_id: str, entered: Iterable[WorkerKey], earlier: Commits) -> None:
    """Adds to the root's lists. A run of an earlier format thereby becomes one of the present format."""
    root = layout.require_same_run(files, run_id)
    listed = _parse(files, root)
    lists = {
        "workers": sorted({*listed.workers, *entered}),
        "commits": all_commits(listed.commits, earlier),
    }
    files.write(layout.METADATA, layout.group(capture=root | {"format": layout.FORMAT} | lists))


def _parse(files: Files, root: Mapping[str, Any]) -> Manifest:
    try:
        entered = frozenset((int(attempt), int(worker)) for attempt, worker in root.get("workers", ()))
        return Manifest(entered, parse_commits(root.get("commits", {})))
    except (TypeError, ValueError, AttributeError, OverflowError):
        raise layout.damaged(files, layout.METADATA, "it does not list the run's files") from None


_MOST = 1 << 16  # attempts or workers, so that a damaged number can't use up the memory


def _traces(files: Files) -> dict[str, set[str]]:
    """For each writer, what it has left that outlasts its index files.

    That is a folder in "live" or "index", an array in "values", or an array that was "sealed" for it.
    """
    folders = ["live", "index", *(f"values/{tap}" for tap in files.names("values"))]
    found: dict[str, set[str]] = {}
    with ThreadPoolExecutor(16) as pool:
        for folder, names in zip(
            folders, (pool.map if files.remote else map)(files.names, folders), strict=True
        ):
            for match in filter(None, map(layout.WRITER.match, names)):
                kind = "sealed" if "-sealed-" in match.string else folder.partition("/")[0]
                found.setdefault(match[0], set()).add(kind)
    return found


def _expected_workers(statuses: Sequence[Status], writers: Iterable[str]) -> frozenset[WorkerKey]:
    """The workers whose status files a run of format 1 should have."""
    wrote = set(filter(None, map(layout.worker_of, writers)))
    latest = max([*(attempt for attempt, _ in wrote), *(status.attempt for status in statuses)], default=-1)
    expected = wrote | {(attempt, 0) for attempt in range(min(latest + 1, _MOST))}
    for status in statuses:
        # The chief goes on only once all workers have joined.
        if (status.attempt, 0) in wrote or (status.worker == 0 and status.state == "closed"):
            expected |= {(status.attempt, worker) for worker in range(min(status.workers, _MOST))}
    return frozenset(expected)


def _expected_commits(
    statuses: Sequence[Status], left: Mapping[str, set[str]], found: Sequence[IndexFile]
) -> Commits:
    """A commit that failed leaves a gap too, but its records are counted as dropped."""
    lossy = {(status.attempt, status.worker) for status in statuses if status.dropped}
    ended = {(status.attempt, status.worker) for status in statuses if status.state != "open"}
    indexed = {layout.worker_of(file.writer) for file in found}
    # A writer's own index file, which has no suffix, begins where its last one ended, whatever failed between.
    expected = [
        {file.writer: [(0, file.last)]}
        for file in found
        if layout.worker_of(file.writer) not in lossy or file.key.rpartition("/")[2].count("-") == 1
    ]
    for writer, kinds in left.items():
        worker = layout.worker_of(writer)
        # A worker that was killed may have written chunks, and no commit yet.
        committed = kinds & {"index", "sealed"} or (
            worker in ended and ("values" in kinds or worker not in lossy)
        )
        if committed and worker not in indexed:
            expected.append({writer: [(0, 0)]})
    return all_commits(*expected)
