"""`capture.open` and `Run`: a stored run, as users read it.

A `Run` holds one `Catalog`, checks its methods' arguments, and leaves the work to the other modules of this package.
"""

from __future__ import annotations

import bisect
import importlib
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Unpack

import pandas as pd

from capture._analysis.read.catalog import Catalog, Query, did_you_mean
from capture._analysis.read.columns import INDEX_COLUMNS, numbers, ordered, to_frame, used
from capture._analysis.read.filters import Where, listed, parse_all, wants_complete
from capture._analysis.read.roles import GRADIENTS, ROLE_COLUMNS, describe, first_rows
from capture._analysis.read.selection import Selection, select
from capture._analysis.read.steps import NO_STEPS
from capture._analysis.read.summaries import (
    first_nonfinite,
    merge_keys,
    merged_histograms,
    merged_statistics,
    overview,
    run_as_html,
    run_as_text,
    scan,
    with_statistics,
)
from capture._analysis.read.tables import to_arrow, to_pandas, to_ray
from capture._core import display
from capture._core.description import ModelDescription
from capture._core.errors import StoreError
from capture._core.record import Array, Record
from capture._core.sampling import whole
from capture._store import layout
from capture._store.files import Files
from capture._store.index import STATISTICS
from capture._store.location import open_files
from capture._store.manifest import Inventory
from capture._store.rendezvous import polls
from capture._store.replay import Cause, Kind, kept_steps, read_cause, replayable_steps
from capture._store.workers import described_models, patched_names

if TYPE_CHECKING:
    import plotly.graph_objects as go
    import pyarrow as pa
    import ray.data
    import xarray as xr

    from capture._analysis.read.arrays import RecentArrays

#: One tap, a glob, several of those, or `None` for all.
Names = str | Iterable[str] | None


def open(
    path: str | os.PathLike[str],
    *,
    attempt: Literal["latest", "all"] | int = "latest",
    storage_options: Mapping[str, Any] | None = None,
    wait: float = 0,
) -> Run:
    """Opens a run for reading. It may be closed, crashed or still being written.

    Args:
        path: The run's folder, or its `s3://` or `gs://` URL.
        attempt: A job that restarts may go back and run some steps again. `"latest"` shows only the training that
            it went on with, `"all"` also what that replaced, and a number all the records of that one attempt.
        storage_options: For a bucket, the keyword arguments of obstore's `S3Store` or `GCSStore`.
        wait: Seconds to wait for a run that is about to start.

    Returns:
        A `Run`. No value has been read yet.

    Raises:
        FileNotFoundError: There is nothing at the path.
        StoreError: What is there is not a run, or can't be reached.

    Example:
        >>> run = capture.open("runs/a")
        >>> run.taps
        ['batch/loss', 'dense/output']
    """
    if isinstance(attempt, str) and attempt not in ("latest", "all"):
        raise ValueError(f'`attempt` is "latest", "all" or a number, not {attempt!r}.')
    only = None if isinstance(attempt, str) else whole("attempt", attempt, least=0)
    files = open_files(path, storage_options)
    wait_for_run(files, wait)
    run = Run(files, attempt != "latest", only)
    if only is not None and only >= run.attempts:
        raise ValueError(f"The run at {run.path} has no attempt {only}. Its last is {run.attempts - 1}.")
    return run


class Run:
    """The records that a run held when it was opened or last refreshed. `capture.open` makes one.

    `run[name]` is `run.array(name)`, `name in run` tells whether a tap has a record, and iterating over the run
    is `run.follow()`. Once the run is overwritten, its members raise `StoreError` until `refresh` is called.

    Most methods take filters: `step`, `mode`, `epoch`, `replica`, `call`, `backward`, `worker`, `attempt` and
    `train_step`. Each is one value, several, or a slice that includes both its ends. With `complete` true, they
    take only the steps that every replica has delivered.

    Example:
        >>> run = capture.open("runs/a")
        >>> run.complete, run.attempts, run.dropped
        (True, 1, {})
        >>> run["batch/loss"].values.tolist()
        [4.0, 2.0, 1.0]
    """

    _recent: RecentArrays | None = None

    def __init__(self, files: Files, every_attempt: bool, only: int | None = None) -> None:
        self._catalog = Catalog(files, every_attempt=every_attempt, only=only)

    def __reduce__(self) -> tuple[object, ...]:
        return Run, (self._catalog.files, self._catalog.every_attempt, self._catalog.only)

    def __copy__(self) -> Run:
        """The same records, in a run that is refreshed on its own."""
        twin = object.__new__(Run)
        twin._catalog = self._catalog
        return twin

    def __repr__(self) -> str:
        try:
            return run_as_text(self._catalog)
        except StoreError as error:
            return f"<capture.Run: {error}>"

    def _repr_html_(self) -> str:
        try:
            return run_as_html(self._catalog)
        except StoreError as error:
            return display.panel("bad", display.bold("capture.Run"), f": {error}")

    def _ipython_key_completions_(self) -> list[str]:
        return self.taps

    def __contains__(self, name: object) -> bool:
        self._catalog.before_reading()
        return name in self._catalog.taps

    def __getitem__(self, name: str) -> xr.DataArray:
        return self.array(name)

    def __iter__(self) -> Iterator[Record]:
        return self.follow()

    @property
    def path(self) -> str:
        """The run's absolute path or URL."""
        return self._catalog.files.path

    @property
    def taps(self) -> list[str]:
        """The names of the taps that have a record, sorted."""
        self._catalog.before_reading()
        return list(self._catalog.taps)

    @property
    def dropped(self) -> dict[str, int]:
        """How many records of each tap were lost, over all workers and attempts."""
        self._catalog.require_same_run()
        return dict(self._catalog.dropped)

    @property
    def dropped_values(self) -> dict[str, int]:
        """How many records of each tap kept only their statistics, because the run had no more room for values."""
        self._catalog.require_same_run()
        return self._catalog.dropped_values

    @property
    def gaps(self) -> list[range]:
        """The training steps that a killed job did not store, and that its restart did not run again."""
        self._catalog.require_same_run()
        return list(self._catalog.gaps)

    @property
    def complete(self) -> bool:
        """Whether the latest attempt ended cleanly, and the run holds all that was recorded. `repr` says why not."""
        self._catalog.require_same_run()
        return self._catalog.state == "complete"

    @property
    def closed(self) -> bool:
        """Whether every worker of the latest attempt closed its session, cleanly or on an exception."""
        return self._inventory.closed

    @property
    def attempts(self) -> int:
        """How many times the job has started."""
        return self._inventory.attempts

    @property
    def patched(self) -> list[str]:
        """The names whose values `capture.patch` changed while the run was recorded."""
        return patched_names(self._inventory.files)

    @property
    def models(self) -> list[ModelDescription]:
        """What each watched model is: its `name`, `prefix`, `layers`, `losses` and `optimizers`."""
        return described_models(self._inventory.files, self._catalog.only)

    @property
    def replayable(self) -> list[int]:
        """The sorted numbers of the steps that are stored whole, for `capture.replay` and `capture.explain`."""
        return replayable_steps(self._inventory.files, self._catalog.shows)

    @property
    def cause(self) -> Cause | None:
        """What `capture run --replay` found in the step that went wrong, if it found anything."""
        files = self._inventory.files
        if (cause := read_cause(files)) is None:
            return None
        # It is of the first step that was kept at or after its own.
        kept = [
            step for step in kept_steps(files, kind=cause.mode) if cause.mode == "eval" or step >= cause.step
        ]
        return cause if not kept or kept[0] in kept_steps(files, self._catalog.shows, cause.mode) else None

    @property
    def options(self) -> dict[str, Any]:
        """The latest session's options, as JSON."""
        return dict(next((status.options for status in self._inventory.latest if status.options), {}))

    def refresh(self) -> None:
        """Picks up what has been written since the run was opened. Earlier arrays keep their records.

        Example:
            >>> run = capture.open("runs/a")
            >>> run.refresh()
            >>> len(run.index())
            6
        """
        self._catalog = self._catalog.refreshed()

    def records(self, name: Names = None, **where: Unpack[Where]) -> Iterator[Record]:
        """Reads records one by one, each with the exact shape, dtype and bits of its tensor.

        Args:
            name: A tap's name, a glob such as `"head/*"`, a list of those, or `None` for all taps.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            An iterator of `Record`s: steps in the order they ran, then by replica, then by call. For several
            taps, the records of one step and replica come in the order they were computed.

        Example:
            >>> run = capture.open("runs/a")
            >>> [(record.step, float(record.value)) for record in run.records("batch/loss", step=[0, 2])]
            [(0, 4.0), (2, 1.0)]
        """
        return self._select(name, where, *STATISTICS).records()

    def follow(
        self, name: Names = None, *, poll: float = 1.0, timeout: float | None = 600.0, **where: Unpack[Where]
    ) -> Iterator[Record]:
        """Reads the stored records and then each new one, until the run closes. It refreshes the run.

        Args:
            name: A tap's name, a glob such as `"head/*"`, a list of those, or `None` for all taps.
            poll: Seconds between looks for new records.
            timeout: Seconds to wait with nothing written, or `None` to wait for ever.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            An iterator of `Record`s.

        Raises:
            TimeoutError: Nothing was written for `timeout` seconds. A crashed run never closes.

        Example:
            >>> run = capture.open("runs/a")
            >>> [record.step for record in run.follow("batch/loss", timeout=60)]
            [0, 1, 2]
        """
        filters = parse_all(where)
        query = Query(
            None if name is None else sorted(set(_given(name))), filters, every_attempt="attempt" in filters
        )
        if wants_complete(where):
            query = replace(query, steps=NO_STEPS)
        return self._follow(query, poll, math.inf if timeout is None else timeout)

    def array(self, name: str, **where: Unpack[Where]) -> xr.DataArray:
        """Stacks a tap's records into one array, which reads values only when they are used.

        Args:
            name: A tap's exact name.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            A `(record, *dims)` DataArray with the filters as coordinates. Where shapes differ it is padded
            with NaN, or with zero if the dtype has no NaN.

        Example:
            >>> run = capture.open("runs/a")
            >>> dict(run.array("dense/output", step=slice(1, 2)).sizes)
            {'record': 2, 'example': 4, 'unit': 2}
        """
        from capture._analysis.read import arrays

        if where:
            return arrays.stack(self._select_one(name, where), name).array()
        if self._recent is None or self._recent.catalog is not self._catalog:
            self._recent = arrays.RecentArrays(self._catalog)
        return self._recent.stack(self._catalog.require(name)).array()

    def rows(self, name: str, **where: Unpack[Where]) -> xr.DataArray:
        """Joins a tap's records along their first axis, as if all batches were one. A scalar is one row.

        Args:
            name: A tap's exact name.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            A DataArray that reads values only when they are used, with each row's step and so on as coordinates.

        Example:
            >>> run = capture.open("runs/a")
            >>> run.rows("dense/output").shape  # three batches of four
            (12, 2)
        """
        from capture._analysis.read import arrays

        return arrays.rows(self._select_one(name, where), name)

    def examples(self, names: str | Iterable[str], **where: Unpack[Where]) -> xr.Dataset:
        """Lines up several taps example by example, over the steps that all of them have.

        Args:
            names: Names or globs of taps whose first axis is the batch. A scalar is repeated for each example.
            **where: Filters such as `step=3`, which `capture.Run` lists.
                `backward` chooses among gradients, and leaves the other taps as they are.

        Returns:
            A Dataset along `example` with a variable for each tap. It reads values only when they are used.

        Example:
            >>> run = capture.open("runs/a")
            >>> both = run.examples(["dense/output", "batch/loss"], step=1)
            >>> both["dense/output"].shape, both["batch/loss"].values.tolist()
            ((4, 2), [2.0, 2.0, 2.0, 2.0])
        """
        from capture._analysis.read import arrays

        if not (names := self._named(names)):
            raise ValueError("Name the taps to line up, as in `run.examples(['batch/x', 'batch/loss'])`.")
        forward: Mapping[str, Any] = {**where, "backward": None}
        gradients = self._gradients(names, forward) if where.get("backward") is not None else set()
        parse_all(where)
        # That of the model whose prefix the first tap has.
        own = [
            tap
            for tap in self.taps
            if tap.endswith("batch/id") and names[0].startswith(tap.removesuffix("batch/id"))
        ]
        ids = next(
            ((self._select_one(tap, forward), tap) for tap in sorted(own, key=len, reverse=True)), None
        )
        return arrays.aligned(
            {name: self._select_one(name, where if name in gradients else forward) for name in names}, ids
        )

    def tokens(self, name: str, mask: str | None = None, **where: Unpack[Where]) -> xr.DataArray:
        """Joins batches of sequences token by token, whatever their lengths.

        Args:
            name: A tap whose first two axes are the example and the position.
            mask: A tap of shape `(example, position)`, such as the token ids. Where it is zero, the token is left out.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            A `(token, *rest)` DataArray that reads values only when they are used. The coordinate `example` counts the
            sequences from 0, and `position` is the token's place in its own.

        Example:
            >>> tokens = capture.open("runs/a").tokens("dense/output", step=0)
            >>> tokens.sel(example=1)["position"].values.tolist()
            [0, 1]
        """
        from capture._analysis.read import arrays

        forward: Mapping[str, Any] = {**where, "backward": None}
        masks = None if mask is None else (self._select_one(mask, forward), mask)
        return arrays.tokens(self._select_one(name, where), name, masks)

    def batches(
        self, name: str | xr.DataArray, size: int, shuffle: int | None = None, **where: Unpack[Where]
    ) -> Iterator[Array]:
        """Goes once through a tap's rows in batches, in bounded memory, as for training a probe on them.

        Args:
            name: A tap's exact name. Or an array of rows, such as `tokens` gives.
            size: The rows in a batch. Only the last may have fewer.
            shuffle: A seed by which to shuffle the rows. By default they are in order.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            An iterator of NumPy arrays.

        Example:
            >>> [batch.shape for batch in capture.open("runs/a").batches("dense/output", 5, shuffle=0)]
            [(5, 2), (5, 2), (2, 2)]
        """
        from capture._analysis.read import arrays

        size, seed = (
            whole("size", size, least=1),
            None if shuffle is None else whole("shuffle", shuffle, least=0),
        )
        return arrays.batches(
            self.rows(name, **where) if isinstance(name, str) else name.sel(dict(where)), size, seed
        )

    def index(self, name: Names = None, **where: Unpack[Where]) -> pd.DataFrame:
        """Lists records, and reads no value.

        Args:
            name: A tap's name, a glob such as `"head/*"`, a list of those, or `None` for all taps.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            A row for each record, in the order of `records`, with its step, replica, dtype, shape and so on.

        Example:
            >>> run = capture.open("runs/a")
            >>> run.index("dense/output")[["step", "dtype", "shape"]].values.tolist()[0]
            [0, 'float32', (4, 2)]
        """
        query = self._query(name, where)
        table = self._catalog.table(query, INDEX_COLUMNS)
        return to_frame(ordered(table, by_call=query.one_tap), INDEX_COLUMNS)

    def stats(
        self, name: Names = None, *, by: str | Iterable[str] | None = None, **where: Unpack[Where]
    ) -> pd.DataFrame:
        """Gives the statistics of records, whether their values or only their statistics were kept.

        Args:
            name: A tap's name, a glob such as `"head/*"`, a list of those, or `None` for all taps.
            by: Merges a tap's records that agree in these columns, as if their elements were one tensor.
                `by="step"` merges replicas, calls and backward passes, and `by=()` everything.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            The rows of `index`, or one for each group, with `count`, `min`, `max`, `mean`, `std`, `l2`, `zeros`,
            `nans` and `infs`. The extremes and moments are those of the finite elements.

        Example:
            >>> run = capture.open("runs/a")
            >>> run.stats("dense/output")["mean"].tolist()
            [3.5, 13.5, 23.5]
            >>> run.stats("dense/output", by=())["mean"].tolist()
            [13.5]
        """
        keys = None if by is None else merge_keys(by)
        table = with_statistics(self._select(name, where, *STATISTICS))
        frame = to_frame(table, (*INDEX_COLUMNS, *STATISTICS))
        return frame if keys is None else merged_statistics(frame, keys)

    def histogram(
        self, name: Names = None, *, by: str | Iterable[str] = (), **where: Unpack[Where]
    ) -> pd.DataFrame:
        """Counts the finite elements of records in 97 fixed bins, whose edges are powers of two.

        Args:
            name: A tap's name, a glob such as `"head/*"`, a list of those, or `None` for all taps.
            by: The columns to keep apart, as in `stats`. By default each tap has one histogram.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            A row for each bin of each histogram, with `lower`, `upper` and `count`.

        Example:
            >>> run = capture.open("runs/a")
            >>> run.histogram("batch/loss").query("count > 0")["lower"].tolist()
            [1.0, 2.0, 4.0]
        """
        keys = merge_keys(by)
        return merged_histograms(self._select(name, where, "histogram"), keys)

    def scan(
        self,
        name: Names = None,
        *,
        columns: Iterable[str] | None = None,
        compute: bool = True,
        **where: Unpack[Where],
    ) -> Iterator[pd.DataFrame]:
        """Gives the rows of `stats` a part at a time, for a run whose index does not fit in memory.

        Args:
            name: A tap's name, a glob such as `"head/*"`, a list of those, or `None` for all taps.
            columns: The columns to read. By default all; a few are much quicker.
            compute: If false, no value is read, and the statistics of large stored values are missing.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            An iterator of DataFrames of bounded size, in no order.

        Example:
            >>> run = capture.open("runs/a")
            >>> max(float(frame["max"].max()) for frame in run.scan(columns=["max"]))
            27.0
        """
        known = (*INDEX_COLUMNS, *STATISTICS)
        wanted = listed(known if columns is None else columns)
        for column in set(wanted) - set(known):
            raise ValueError(f"{column!r} is not a column. The columns are {', '.join(known)}.")
        return scan(self._catalog, self._query(name, where), wanted, compute=compute)

    def overview(self, name: Names = None, **where: Unpack[Where]) -> pd.DataFrame:
        """Says what the run holds, and reads no value.

        Args:
            name: A tap's name, a glob such as `"head/*"`, a list of those, or `None` for all taps.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            A row for each tap: how many `records` it has and how many of them have `values`, its `modes`,
            `first_step`, `last_step`, `dtype` and `shape`. In `shape`, an extent that varies is `None`.

        Example:
            >>> run = capture.open("runs/a")
            >>> run.overview()[["name", "records", "shape"]].values.tolist()
            [['batch/loss', 3, ()], ['dense/output', 3, (4, 2)]]
        """
        return overview(self._catalog, self._query(name, where))

    def plot(self, name: str | Iterable[str], **where: Unpack[Where]) -> go.Figure:
        """Draws what the report would: one tap over the steps, several as a map of layers by steps, or one record.

        Args:
            name: A tap's name, a glob such as `"*/kernel/grad"`, or a list of those.
            **where: Filters such as `step=3`, which `capture.Run` lists. If they leave one step of one tap, and its
                values were kept, the figure is the picture of that step's first faulty record, or else of its first.

        Returns:
            A Plotly figure, which a notebook shows.

        Example:
            >>> run = capture.open("runs/a")
            >>> run.plot("batch/loss").data[0].y.tolist()
            [4.0, 2.0, 1.0]
            >>> run.plot("dense/output", step=1).data[0].z.shape
            (4, 2)
        """
        if not (names := self._named(name)):
            raise ValueError("Name the taps to draw, as in `run.plot('*/kernel/grad')`.")
        # By name, since the page is built on this module.
        return importlib.import_module("capture._analysis.page.figures").figure(self, names, where)

    def first_nonfinite(self, *, skipped: bool = True) -> Record | None:
        """Finds where a NaN or Inf first appeared. Taps in the session's `allow_nonfinite` never count.

        Args:
            skipped: Whether the overflows count for which a loss scaler skipped a step.

        Returns:
            The earliest such `Record` in the order of computation, or `None`.

        Example:
            >>> record = capture.open("runs/diverged").first_nonfinite()
            >>> record.name, record.step
            ('dense/output', 2)
        """
        return first_nonfinite(self._catalog, skipped=skipped)

    def to_arrow(self, name: str, **where: Unpack[Where]) -> pa.RecordBatchReader:
        """Streams a tap's records as Arrow batches.

        Args:
            name: A tap's exact name.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            A reader with a row for each record: the columns of `index`, and the elements as a flat `value`.

        Example:
            >>> run = capture.open("runs/a")
            >>> run.to_arrow("batch/loss").read_all()["value"].to_pylist()
            [[4.0], [2.0], [1.0]]
        """
        return to_arrow(self._select_one(name, where))

    def to_pandas(self, name: str, **where: Unpack[Where]) -> pd.DataFrame:
        """Gives a tap's values as a tidy table. It has a row for each element, so use it for small values.

        Args:
            name: A tap's exact name.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            A DataFrame of each element's step, replica and so on, its place on each axis, and its `value`.

        Example:
            >>> run = capture.open("runs/a")
            >>> run.to_pandas("dense/output", step=0)[["example", "unit", "value"]].iloc[-1].tolist()
            [3.0, 1.0, 7.0]
        """
        return to_pandas(self._select_one(name, where), name)

    def to_ray(self, name: str, **where: Unpack[Where]) -> ray.data.Dataset:
        """Gives a tap's records as a Ray dataset. Its tasks read the run, so every node must reach it.

        Args:
            name: A tap's exact name.
            **where: Filters such as `step=3`, which `capture.Run` lists.

        Returns:
            A dataset with the rows of `to_arrow`.

        Example:
            >>> run = capture.open("runs/a")
            >>> run.to_ray("dense/output").count()
            3
        """
        return to_ray(self._select_one(name, where))

    @property
    def _inventory(self) -> Inventory:
        self._catalog.require_same_run()
        return self._catalog.inventory

    def _named(self, names: str | Iterable[str]) -> list[str]:
        """The taps that these names and globs stand for, in their order. Each must stand for one."""
        taps = self._catalog.taps
        found = (_expanded(name, taps) or [self._catalog.require(name)] for name in _given(names))
        return list(dict.fromkeys(tap for some in found for tap in some))

    def _query(self, name: Names, where: Mapping[str, Any]) -> Query:
        names = None if name is None else sorted(self._named(name))
        filters = parse_all(where)
        steps = self._catalog.complete_steps if wants_complete(where) else None
        return Query(names, filters, every_attempt="attempt" in filters, steps=steps)

    def _select(self, name: Names, where: Mapping[str, Any], *extra: str) -> Selection:
        return select(self._catalog, self._query(name, where), *extra)

    def _select_one(self, name: str, where: Mapping[str, Any]) -> Selection:
        return self._select(self._catalog.require(name), where)

    def _gradients(self, names: list[str], where: Mapping[str, Any]) -> set[str]:
        """Those of the taps that the filter `backward` applies to."""
        table = self._catalog.table(self._query(names, where), (*ROLE_COLUMNS, "backward"))
        taps = describe(first_rows([table]), self._catalog.taps)
        later = used(table.filter(numbers(table, "backward") > 0), "name")
        return {*later, *(name for name, tap in taps.items() if tap.role in GRADIENTS)}

    def _follow(self, query: Query, poll: float, timeout: float) -> Iterator[Record]:
        """`query.after` remembers the commits that were yielded, and `query.steps` the steps that were complete."""
        patterns = query.names
        while True:
            catalog, closed = self._catalog, self.closed
            if catalog.commits != query.after or closed:
                if patterns is not None:  # a tap that matches may begin at any time
                    names = {tap for pattern in patterns for tap in _expanded(pattern, catalog.taps)}
                    query = replace(query, names=sorted(names))
                yield from select(catalog, query, *STATISTICS).records()
                if query.steps is not None:  # and each step that has become complete, from its start
                    fresh = replace(query, after={}, steps=catalog.complete_steps.without(query.steps))
                    yield from select(catalog, fresh, *STATISTICS).records()
                    query = replace(query, steps=query.steps.union(catalog.complete_steps))
                query = replace(query, after=catalog.commits)
            if closed:
                self._named(patterns or ())
                return
            deadline = time.monotonic() + timeout
            self._refresh_same_run()
            while self._catalog.commits == query.after and not self.closed:
                if time.monotonic() >= deadline:
                    raise TimeoutError(
                        f"The run at {self.path} is open, and nothing was written to it for {timeout:g} s. "
                        "If its job died, read it with `run.records()`; if it is idle, raise `timeout`."
                    )
                time.sleep(min(poll, timeout))
                self._refresh_same_run()

    def _refresh_same_run(self) -> None:
        """As `refresh`, but it raises if another job has overwritten the run."""
        fresh = self._catalog.refreshed()
        self._catalog.require_same_run()
        self._catalog = fresh


def _given(name: str | Iterable[str]) -> list[str]:
    return list(name) if isinstance(name, Iterable) and not isinstance(name, str | bytes) else [name]


def _expanded(pattern: str, taps: Sequence[str]) -> list[str]:
    """Of these sorted taps, the one of this very name, or else those that match it as a glob."""
    if not isinstance(pattern, str):
        return []
    place = bisect.bisect_left(taps, pattern)
    if pattern in taps[place : place + 1]:
        return [pattern]
    return [tap for tap in taps if fnmatchcase(tap, pattern)]


def wait_for_run(files: Files, seconds: float) -> None:
    """Returns once there is a run, or the time is up. Opening it then says what is there instead."""
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"`wait` must be a number of seconds, such as 60, not {seconds!r}.")
    if not float(seconds) >= 0:
        raise ValueError(f"`wait` is {seconds}. Give a number of seconds, zero or more.")
    for _ in polls(files, seconds) if seconds else ():
        if layout.read_root(files) is not None:
            return


RunLike = Run | str | os.PathLike[str]


def as_run(run: RunLike, storage_options: Mapping[str, Any] | None = None) -> Run:
    """Lets every analysis take a run or its path."""
    return run if isinstance(run, Run) else open(run, storage_options=storage_options)


def kept_steps_of(run: RunLike, kind: Kind = "train") -> tuple[Files, dict[int, dict[int, str]], list[int]]:
    """The run's files, all its kept steps, and those of them that no later attempt has replaced."""
    catalog = as_run(run)._catalog
    shown = kept_steps(catalog.files, catalog.shows, kind)
    return (
        catalog.files,
        shown if catalog.only is not None else kept_steps(catalog.files, kind=kind) | shown,
        list(shown),
    )


def matching(names: Sequence[str], patterns: str | Iterable[str] | None) -> list[str]:
    """The names that match any of the patterns, or all for `None`. A name itself is never read as a glob."""
    if patterns is None:
        return list(names)
    chosen, ordered_names = set[str](), sorted(names)
    for pattern in listed(patterns):
        if not (found := _expanded(pattern, ordered_names)):
            hint = did_you_mean(pattern, names) or "`capture ls` lists the taps."
            raise KeyError(f"No tap matches {pattern!r}. {hint}")
        chosen.update(found)
    return [name for name in names if name in chosen]
