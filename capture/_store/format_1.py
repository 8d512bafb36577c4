"""Format 1 has no list of a run's files. This infers what it can of one from the files that are left."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from capture._store import commits, layout
from capture._store.commits import Commits
from capture._store.index import IndexFile
from capture._store.protocol import Files
from capture._store.workers import Status, WorkerKey

_MOST = 1 << 16  # attempts or workers, so that a damaged number can't use up the memory


def traces(files: Files) -> dict[str, set[str]]:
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


def expected_workers(statuses: Sequence[Status], writers: Iterable[str]) -> frozenset[WorkerKey]:
    wrote = set(filter(None, map(layout.worker_of, writers)))
    latest = max([*(attempt for attempt, _ in wrote), *(status.attempt for status in statuses)], default=-1)
    expected = wrote | {(attempt, 0) for attempt in range(min(latest + 1, _MOST))}
    for status in statuses:
        # The chief goes on only once all workers have joined.
        if (status.attempt, 0) in wrote or (status.worker == 0 and status.state == "closed"):
            expected |= {(status.attempt, worker) for worker in range(min(status.workers, _MOST))}
    return frozenset(expected)


def expected_commits(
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
    return commits.union(*expected)
