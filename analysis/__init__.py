"""Everything that works on a stored run. It is installed as `capture._analysis`, and needs no TensorFlow.

`read` opens a run. `checks`, `diff`, `export` and `page` build on it. Users reach them all through `capture`.
"""
