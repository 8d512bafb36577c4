"""The TensorFlow back end: what a tap traces, and how the host gets its records.

As a function is traced, a tap goes through `tapping`, `pending` and `payload` to `queue_ops`, or under XLA to
`buffer_ops`. When the function runs, `calls` sets its gates, and `readback` gives the runtime's drain what it wrote.
`snapshots`, `rerun` and `origins` serve replay.
"""
