"""Keeps a training step that went wrong, runs it again, and finds the op that made its first bad value.

While a job runs, `keeper` holds a recent state and the batches since, and `writer` stores a step that is to be kept,
in the format of `_store/replay.py`. Later, `rerun` puts a model back in that state and `explain` names the cause.
What they need of TensorFlow or another back end is in `backend`.
"""
