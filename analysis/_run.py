"""A stored run, as users read it."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack

import pandas as pd

from analysis import (
    _columns,
    _filters,
    _nonfinite,
    _order,
    _overview,
    _roles,
    _selection,
    _summaries,
    _tables,
)
from analysis._catalog import Catalog, Query
from analysis._filters import Where
from analysis._selection import Selection
from capture._core.record import Record
from capture._store.files import Files, open_files
from capture._store.index import STATISTICS
from capture._store.manifest import Inventory
from capture._store.workers import Status

if TYPE_CHECKING:
    import pyarrow as pa
    import ray.data
    import xarray as xr

#: One tap, several, or `None` for all.
Names = str | Iterable[str] | None


def open(
    path: str | os.PathLike[str],
    *,
    attempt: Literal["latest", "all"] = "latest",
    storage_options: Mapping[str, Any] | None = None,
) -> Run:
    """Opens the run in a folder or at an `s3://` or `gs://` URL. It may be live, closed or crashed.

    Where a restarted job ran steps again, the run shows the latest attempt of each, unless `attempt="all"`.
    `storage_options` are the keyword arguments of obstore's `S3Store` or `GCSStore`.
    """
    if attempt not in ("latest", "all"):
        raise ValueError(
            f'`attempt` is "latest" or "all", not {attempt!r}. To read one attempt, open the run with '
            '"all" and filter, as in `run.records(name, attempt=0)`.'
        )
    return Run(open_files(path, storage_options), attempt == "all")


class Run:
    """The records that a run held when it was opened or last refreshed. `capture.open` makes one.

    Most methods take the filters `step`, `mode`, `epoch`, `replica`, `call`, `backward`, `worker`, `attempt`
    and `train_step`. Each is one value, several, or a slice that includes both its ends.

    Once the run is overwritten, its members raise `StoreError` until `refresh` is called.
    """

    def __init__(self, files: Files, every_attempt: bool) -> None:
        self._catalog = Catalog(files, every_attempt=every_attempt)

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._catalog.files, self._catalog.every_attempt)

    def __copy__(self) -> Run:
        """The same records, in a run that is refreshed on its own."""
        twin = object.__new__(Run)
        twin._catalog = self._catalog
        return twin

    def __repr__(self) -> str:
        return _overview.as_text(self)

    def _repr_html_(self) -> str:
        return _overview.as_html(self)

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
        return dict(sum((Counter(status.dropped) for status in self._inventory.statuses), Counter[str]()))

    @property
    def complete(self) -> bool:
        """Whether every worker of the latest attempt closed its session cleanly, and no file is missing."""
        return (
            self.closed
            and not self._catalog.inventory.missing
            and all(status.state == "closed" for status in self._latest)
        )

    @property
    def closed(self) -> bool:
        """Whether every worker of the latest attempt closed its session, cleanly or on an exception."""
        latest = self._latest
        ended = sum(status.state != "open" for status in latest)
        return ended >= max((status.workers for status in latest), default=1)

    @property
    def attempts(self) -> int:
        """How many times the job has started."""
        return self._inventory.attempts

    @property
    def options(self) -> dict[str, Any]:
        """The latest session's options, as JSON."""
        return dict(next((status.options for status in self._latest if status.options), {}))

    def refresh(self) -> None:
        """Picks up what has been written since. Arrays that were made before keep their records."""
        self._catalog = self._catalog.refreshed()

    def records(self, name: Names = None, **where: Unpack[Where]) -> Iterator[Record]:
        """Exact records: steps as they ran, then by replica, then by call (for several taps, by `seq`)."""
        return self._select(name, where, *STATISTICS).records()

    def follow(
        self, name: Names = None, *, poll: float = 1.0, timeout: float | None = 600.0, **where: Unpack[Where]
    ) -> Iterator[Record]:
        """The stored records, and then each new one, until the run closes. It refreshes the run.

        A crashed run never closes, so `timeout` seconds with nothing written raise `TimeoutError`.
        """
        query = Query(None if name is None else _listed(name), _filters.parse_all(where))
        return self._follow(query, poll, math.inf if timeout is None else timeout)

    def array(self, name: str, **where: Unpack[Where]) -> xr.DataArray:
        """A lazy `(record, *dims)` array, padded where shapes differ. With no filter it is `run[name]`."""
        from analysis import _arrays

        return _arrays.stacked(self._select_one(name, where), name)

    def rows(self, name: str, **where: Unpack[Where]) -> xr.DataArray:
        """A lazy array of the records joined along their first axis. A scalar is one row."""
        from analysis import _arrays

        return _arrays.rows(self._select_one(name, where), name)

    def examples(self, names: str | Iterable[str], **where: Unpack[Where]) -> xr.Dataset:
        """Lazy rows of several taps, lined up along `example`, from the steps that all of them have.

        A scalar, such as a batch's loss, is repeated for each example of its batch. The filter `backward`
        chooses among gradients, and leaves the other taps as they are.
        """
        from analysis import _arrays

        names = [names] if isinstance(names, str) else list(names)
        if not names:
            raise ValueError("Name the taps to line up, as in `run.examples(['batch/x', 'batch/loss'])`.")
        forward: Mapping[str, Any] = {**where, "backward": None}
        gradients = self._gradients(names, forward) if where.get("backward") is not None else set()
        _filters.parse_all(where)
        return _arrays.aligned(
            {name: self._select_one(name, where if name in gradients else forward) for name in names}
        )

    def index(self, name: Names = None, **where: Unpack[Where]) -> pd.DataFrame:
        """One row for each record, in the order of `records`. Reads no value."""
        query = self._query(name, where)
        table = self._catalog.table(query, _columns.INDEX)
        return _columns.to_frame(_order.ordered(table, by_call=query.one_tap), _columns.INDEX)

    def stats(
        self, name: Names = None, *, by: str | Iterable[str] | None = None, **where: Unpack[Where]
    ) -> pd.DataFrame:
        """The index with `count, min, max, mean, std, l2, zeros, nans, infs` for each record.

        With `by`, a tap's records that agree in those columns are merged as if their elements were one
        tensor: `by="step"` merges replicas, calls and backward passes, and `by=()` everything.
        """
        keys = None if by is None else _summaries.merge_keys(by)
        table = _summaries.with_statistics(self._select(name, where, *STATISTICS))
        frame = _columns.to_frame(table, (*_columns.INDEX, *STATISTICS))
        return frame if keys is None else _summaries.merged_statistics(frame, keys)

    def histogram(
        self, name: Names = None, *, by: str | Iterable[str] = (), **where: Unpack[Where]
    ) -> pd.DataFrame:
        """The `count` of finite elements in each bin from `lower` to `upper`, merged as `stats` merges."""
        keys = _summaries.merge_keys(by)
        return _summaries.merged_histograms(self._select(name, where, "histogram"), keys)

    def scan(
        self,
        name: Names = None,
        *,
        columns: Iterable[str] | None = None,
        compute: bool = True,
        **where: Unpack[Where],
    ) -> Iterator[pd.DataFrame]:
        """The rows of `stats`, or some of its columns, in frames of bounded size and in no order.

        With `compute=False` it reads no value, and the statistics of large stored values are missing.
        """
        known = (*_columns.INDEX, *STATISTICS)
        wanted = list(known if columns is None else [columns] if isinstance(columns, str) else columns)
        for column in set(wanted) - set(known):
            raise ValueError(f"{column!r} is not a column. The columns are {', '.join(known)}.")
        return _summaries.scan(self._catalog, self._query(name, where), wanted, compute=compute)

    def overview(self, name: Names = None, **where: Unpack[Where]) -> pd.DataFrame:
        """One row for each tap. In `shape`, an extent that varies is `None`."""
        return _overview.overview(self._catalog, self._query(name, where))

    def first_nonfinite(self, *, skipped: bool = True) -> Record | None:
        """The earliest record, in the order of computation, that holds a NaN or Inf.

        Taps that are allowed them never count, nor with `skipped=False` do steps that a loss scaler skipped.
        """
        return _nonfinite.first_nonfinite(self._catalog, skipped=skipped)

    def to_arrow(self, name: str, **where: Unpack[Where]) -> pa.RecordBatchReader:
        """The index and each record's flat `value`, read a batch at a time."""
        return _tables.to_arrow(self._select_one(name, where))

    def to_pandas(self, name: str, **where: Unpack[Where]) -> pd.DataFrame:
        """A tidy frame, for small values: each element's record, its place on each axis, and its `value`."""
        return _tables.to_pandas(self._select_one(name, where), name)

    def to_ray(self, name: str, **where: Unpack[Where]) -> ray.data.Dataset:
        """The rows of `to_arrow` as a Ray dataset. Every node must be able to reach the run."""
        dataset: ray.data.Dataset = _tables.to_ray(self._select_one(name, where))
        return dataset

    @property
    def _latest(self) -> list[Status]:
        inventory = self._inventory
        latest = inventory.attempts - 1
        return [status for status in inventory.statuses if status.attempt == latest]

    @property
    def _inventory(self) -> Inventory:
        self._catalog.require_same_run()
        return self._catalog.inventory

    def _query(self, name: Names, where: Mapping[str, Any]) -> Query:
        names = None if name is None else sorted(map(self._catalog.require, _listed(name)))
        return Query(names, _filters.parse_all(where))

    def _select(self, name: Names, where: Mapping[str, Any], *extra: str) -> Selection:
        return _selection.select(self._catalog, self._query(name, where), *extra)

    def _select_one(self, name: str, where: Mapping[str, Any]) -> Selection:
        return self._select(self._catalog.require(name), where)

    def _gradients(self, names: list[str], where: Mapping[str, Any]) -> set[str]:
        table = self._catalog.table(self._query(names, where), (*_roles.COLUMNS, "backward"))
        taps = _roles.describe(_roles.forms_of([table]), self._catalog.taps)
        later = _columns.used(table.filter(_columns.numbers(table, "backward") > 0), "name")
        return {*later, *(name for name, tap in taps.items() if tap.role in _roles.GRADIENTS)}

    def _follow(self, query: Query, poll: float, timeout: float) -> Iterator[Record]:
        while True:
            catalog, closed = self._catalog, self.closed
            if catalog.commits != query.after:
                yield from _selection.select(catalog, query, *STATISTICS).records()
                query = replace(query, after=catalog.commits)
            if closed:
                for name in query.names or ():
                    catalog.require(name)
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
        fresh = self._catalog.refreshed()
        self._catalog.require_same_run()
        self._catalog = fresh


def _listed(name: str | Iterable[str]) -> list[str]:
    return sorted(set(name)) if isinstance(name, Iterable) and not isinstance(name, str | bytes) else [name]
