"""How `capture` gets into other libraries, whatever the library.

`attributes` replaces their attributes and puts them back. `features` holds each such hook back until it is needed.
`upstream` checks that the private names which we rely on are still there. What is hooked, and why, is said by the
packages above: `_session/hook_table.py` for Keras, and `_tf/backend.py` for TensorFlow.
"""
