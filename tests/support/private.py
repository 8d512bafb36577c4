"""The private names that tests need, so that moving one changes only this file.

    from private import main, replace
    replace(monkeypatch, SEAL_COMMITS=2)

A test that the public interface can carry should use none of them. Each is imported on first use.
"""

import importlib
import os
import sys

#: By module. `alias=name` gives a name another, where its own is taken or says too little.
_NAMES = {
    "_analysis.checks": "LiveCheck built_in",
    "_analysis.checks.rules": "RULE_FOLDERS=__path__",
    "_analysis.diff.pairs": "PIECE_ELEMENTS",
    "_analysis.diff.values": "DIFF_PIECE=_PIECE",
    "_analysis.export.tensorboard": "LiveEvents",
    "_analysis.page.records": "MOST_SHOWN_BYTES=MOST_BYTES",
    "_analysis.page.viewer": "ANSWERS Follower Parameters RefusedError Viewer MOST_ELEMENTS _LEAST_PAUSE _PAUSE_RATIO",
    "_analysis.read.arrays": "RECENT_BYTES=MOST_BYTES _RUNS _SHUFFLED_BYTES",
    "_analysis.read.roles": "Role role_of",
    "_analysis.read.selection": "BATCH_BYTES",
    "_analysis.read.sweep": "PROGRESS_DELAY=_DELAY",
    "_analysis.read.trend": "EMPTY HEAD of_records",
    "_cli": "main",
    "_core.fingerprint": "fingerprint fingerprint_of_pieces",
    "_core.options": "parse_options=parse",
    "_core.record": "Ledger NonFinite",
    "_core.statistics": "SIDE STATS bin_edges histograms pool_statistics statistics STATISTICS_PIECE=_PIECE",
    "_hooks.attributes": "Hooks",
    "_hooks.upstream": "checked_names=_names_in",
    "_keras.watch": "watch_fitted",
    "_replay.keeper": "WINDOW_BYTES=MOST_BYTES WINDOW_STEPS=MOST_STEPS",
    "_runtime.drain": "Drain blocks_of",
    "_runtime.expected": "MOST_TAPS",
    "_runtime.notices": "Notices",
    "_runtime.stages": "Stage STAGE_FOLDERS=__path__",
    "_runtime.stages.disk_space": "RATE_BYTES=WINDOW_BYTES RATE_SECONDS=WINDOW_SECONDS",
    "_runtime.writes": "MOST_SCANNED_BYTES",
    "_store.arrays": "CHUNK_BYTES HELD_BYTES REMOTE_CHUNK_BYTES _WIDEST_ROW "
    "_MOST_CHUNKS _PINNED_BATCHES _SMALLEST_CHUNK _SMALLEST_VIEW",
    "_store.buckets": "_RESEND_PAUSES _RETRIES bucket_clock=time",
    "_store.codec": "Grid _WHOLE_ARRAY_CHUNK",
    "_store.files": "LocalFiles",
    "_store.index": "Encoder GROUP_ROWS list_files",
    "_store.layout": "new_root",
    "_store.location": "Destination open_files",
    "_store.rendezvous": "session_files=open_files",
    "_store.replay": "KeptStep Share StepInputs write_cause write_step",
    "_store.sealing": "MERGED_BYTES MERGED_FILES",
    "_store.size_limit": "Limit",
    "_store.writer": "SEAL_COMMITS Writer pack",
    "_strategies": "identity placement",
    "_strategies.ray_train": "_Outcomes _describe _exception_of require_gpus worker_strategy",
    "_strategies.replicas": "STRATEGY_FOLDERS=__path__ known_strategies=_discover",
    "_tf": "tf_internals=internals",
    "_tf.buffer": "DeviceBuffer StorageType",
    "_tf.buffer_reader": "BufferReader",
    "_tf.frames": "FrameClassifier TraceContext",
    "_tf.gradients": "Tapes",
    "_tf.gpu_branch": "run_on_gpu_if=run_if",
    "_tf.hooks": "cluster_coordinator hook_calls hook_dispatch hook_tapes hook_trace_ends hook_trace_keys "
    "hook_v1_runs hook_xla_contexts",
    "_tf.internals": "as_array is_gpu",
    "_tf.queue": "QueueReader",
    "_tf.sizing": "RowsNeeded",
    "_transport": "connect",
    "_transport.local": "LocalTransport QUEUED_BYTES",
}
_HOMES = {
    entry.partition("=")[0]: (f"capture.{module}", entry.rpartition("=")[2])
    for module, entries in _NAMES.items()
    for entry in entries.split()
}


def _home(alias):
    module, name = _HOMES[alias]
    return importlib.import_module(module), name


def __getattr__(alias):
    if alias not in _HOMES:
        raise AttributeError(alias)
    module, name = _home(alias)
    return getattr(__import__(module.__name__, fromlist=[name]), name)  # which may be a submodule


def environment():
    """For a script that imports this folder's modules."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


def replace(monkeypatch, **values):
    """Gives names other values for one test: mostly limits, so that a small run reaches them.

    A script that runs as its own process passes `None`, and they stay.
    """
    for alias, value in values.items():
        (monkeypatch.setattr if monkeypatch else setattr)(*_home(alias), value)


def replay_windows(session):
    """For each copy of the state that an open session holds, the number of batches that it holds after it."""
    return [len(window.steps) for window in session._recording.replay.windows]
