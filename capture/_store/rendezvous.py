"""How the workers of a job come to write one attempt of one run.

A status file of the chief's may be an old job's, and a job's id may be missing or reused. So each peer
leaves a request under a random name, and believes only the answer to that.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from capture._core.errors import StoreError
from capture._core.record import Ledger
from capture._store import index, layout, manifest, workers
from capture._store.files import Files
from capture._store.location import Destination, new_path, open_files
from capture._store.sealing import seal_run
from capture._store.size_limit import Room, measure_room
from capture._store.workers import Status, WorkerFiles

_FOLDER = "joining"
_ADVICE = (
    "Start every worker with the same path, on a file system that they share or in a bucket (s3://, gs://), "
    'or record through Ray with via="ray". If they only start far apart, raise `stall_timeout`.'
)


@dataclass(frozen=True)
class Attempt:
    """What a worker learns as it joins a run."""

    run_id: str
    number: int
    #: For each mode and `tap_counter`, the step with which a job goes on if nothing tells it another.
    next_steps: dict[str, int]
    #: The last notice that the chief posted in an earlier attempt.
    earlier_notice: dict[str, Any] = field(default_factory=dict)
    room: Room | None = None


def files_for(destination: Destination) -> Files:
    if destination.path is None and destination.workers > 1:
        raise ValueError(
            f"This job has {destination.workers} workers, and with no path each would make a run of its own. "
            "Give `capture.session` the same path on every worker."
        )
    return open_files(
        new_path() if destination.path is None else destination.path,
        destination.storage_options,
        durable=destination.durable,
        patience=destination.stall_timeout,
    )


def join(files: Files, destination: Destination) -> tuple[Attempt, WorkerFiles]:
    """Enters this worker in the run. It waits for the others, up to `stall_timeout`."""
    if destination.worker:
        attempt = _ask_chief(files, destination)
        return attempt, enter(files, destination, attempt)
    attempt, own = begin(files, destination)
    if destination.workers > 1:
        try:
            _answer_peers(files, destination, attempt)
        except BaseException:
            with contextlib.suppress(OSError):
                own.report({}, state="failed")
            raise
    return attempt, own


def begin(files: Files, destination: Destination) -> tuple[Attempt, WorkerFiles]:
    """The chief's part: applies `if_exists`, and enters the chief in a new attempt."""
    exists = _holds_run(files)
    if exists and destination.if_exists == "error":
        raise already_exists(files)
    files.create()
    try:
        if exists and destination.if_exists == "resume":
            inventory = manifest.Inventory(files, tolerant=True)
            attempt, earlier = _next_attempt(inventory), inventory.manifest
        else:
            attempt, earlier = _replace_run(files, exists), manifest.Manifest(frozenset(), {})
        if destination.max_size is None:
            attempt = replace(attempt, room=measure_room(files, destination.workers))
        files.write(f"values/{layout.METADATA}", layout.group())
        # The status claims the attempt's number. Where we overwrite, it replaces a late one of the old job's.
        own = enter(files, destination, attempt, exclusive=not exists or destination.if_exists == "resume")
        manifest.extend(files, attempt.run_id, [*earlier.workers, (attempt.number, 0)], earlier.commits)
        return attempt, own
    except FileExistsError:
        raise FileExistsError(
            f"Another process began a run at {files.path} at the same moment. Give each job its own path."
        ) from None


def enter(
    files: Files, destination: Destination, attempt: Attempt, *, exclusive: bool = False
) -> WorkerFiles:
    """Enters a worker that has learnt its attempt."""
    status = Status(
        attempt.number,
        destination.worker,
        destination.workers,
        destination.job,
        destination.description,
        run_id=attempt.run_id,
        ledger=Ledger(),
    )
    layout.require_same_run(files, attempt.run_id)
    own = WorkerFiles(files, status)
    own.enter(exclusive=exclusive)
    return own


def seal_earlier(files: Files, attempt: Attempt) -> None:
    """Seals what crashed attempts left, so that a closed run is plain. It reads as well if this fails."""
    if attempt.number:
        with contextlib.suppress(OSError):
            seal_run(manifest.Inventory(files, tolerant=True), before_attempt=attempt.number)


def _holds_run(files: Files) -> bool:
    # Listed first: a chief that starts meanwhile writes the root before anything else.
    others = [name for name in files.names("") if name not in (_FOLDER, "lost+found", ".DS_Store")]
    if layout.read_root(files) is not None:
        return True
    if others:
        raise FileExistsError(
            f"{files.path} holds files ({', '.join(others[:3])}) and is not a run, so nothing is written or "
            "deleted there. Choose a new or empty folder."
        )
    return False


def already_exists(files: Files) -> FileExistsError:
    return FileExistsError(
        f'There is already a run at {files.path}. Choose another path, or pass if_exists="resume" to add '
        'to it or if_exists="overwrite" to replace it.'
    )


def _replace_run(files: Files, exists: bool) -> Attempt:
    """The new id comes first: it stops a job that is still writing, and disowns all that is not yet deleted."""
    root = layout.new_root()
    files.write(layout.METADATA, root, exclusive=not exists)
    for folder in layout.FOLDERS if exists else ():
        files.delete_folder(folder)
    return Attempt(json.loads(root)["attributes"]["capture"]["id"], 0, {})


def _next_attempt(inventory: manifest.Inventory) -> Attempt:
    """The attempt that resumes a run, and the steps with which it goes on."""
    files = inventory.files
    # A ledger knows of steps that were not sampled, and the index of those that came just before a kill.
    reached = [(status.attempt, status.ledger.next_steps) for status in inventory.statuses if status.ledger]
    for writer in inventory.last_commits:
        if footer := index.latest_footer(files, writer):
            reached.append((layout.attempt_of(writer), footer.next_steps))
    # Training goes on from the latest attempt that trained, since that may have gone back.
    trained = max((attempt for attempt, steps in reached if "train" in steps), default=0)
    next_steps: dict[str, int] = {}
    for attempt, steps in reached:
        for counter, step in steps.items():
            if counter != "train" or attempt == trained:
                next_steps[counter] = max(step, next_steps.get(counter, step))
    # A status that an overwritten job left is not the run's, but it has taken its name.
    number = max([inventory.attempts, *(attempt + 1 for attempt, _ in workers.entered(files))])
    return Attempt(inventory.run_id, number, next_steps, workers.last_notice_of_chief(files))


def _answer_peers(files: Files, destination: Destination, attempt: Attempt) -> None:
    answered: set[str] = set()
    missing = set(range(1, destination.workers))
    answer = json.dumps({**vars(attempt), "workers": destination.workers, "job": destination.job}).encode()
    for _ in polls(files, destination.stall_timeout):
        for name in set(files.names(_FOLDER)) - answered:
            if name.endswith(".request"):
                files.write(f"{_FOLDER}/{name.removesuffix('.request')}.answer", answer)
                answered.add(name)
        missing -= {worker for number, worker in workers.entered(files) if number == attempt.number}
        if not missing:
            joined = [(attempt.number, worker) for worker in range(destination.workers)]
            manifest.extend(files, attempt.run_id, joined, {})
            with contextlib.suppress(OSError):
                files.delete_folder(_FOLDER)
            return
    raise StoreError(
        f"Of {destination.workers} workers, {sorted(missing)} did not join the run at {files.path} within "
        f"{destination.stall_timeout:g} s. {_ADVICE}"
    )


def _ask_chief(files: Files, destination: Destination) -> Attempt:
    # The chief would refuse these too, but then this worker would wait out its time to learn of it.
    if (
        _holds_run(files)
        and destination.if_exists == "error"
        and any(worker == destination.worker for _, worker in workers.entered(files))
    ):
        raise already_exists(files)
    files.create()
    name = f"{_FOLDER}/{destination.worker}-{secrets.token_hex(8)}"
    files.write(f"{name}.request", b"{}")
    try:
        for _ in polls(files, destination.stall_timeout):
            with contextlib.suppress(FileNotFoundError):
                answer = layout.read_json(files, f"{name}.answer")
                break
        else:
            raise StoreError(
                f"Worker {destination.worker} got no answer from the chief (worker 0) through {files.path} "
                f"within {destination.stall_timeout:g} s. If it failed, its error says why. {_ADVICE}"
            )
    finally:
        with contextlib.suppress(OSError):
            files.delete([f"{name}.request", f"{name}.answer"])
    if answer["workers"] != destination.workers or len({answer["job"], destination.job} - {None}) > 1:
        raise StoreError(
            f"Another job, of {answer['workers']} workers, is starting a run at {files.path}. "
            "Give each job its own path."
        )
    share = answer["room"] and Room(*answer["room"])
    return Attempt(answer["run_id"], answer["number"], answer["next_steps"], answer["earlier_notice"], share)


def polls(files: Files, seconds: float) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses, until the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.005
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(2 * pause, 0.5 if files.remote else 0.1)
        yield
