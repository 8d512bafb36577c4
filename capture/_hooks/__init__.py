"""How `capture` gets into other libraries, whatever the library.

`attributes` replaces their attributes and puts them back. `features` holds each such hook back until it is needed.
`upstream` checks that the private names which we rely on are still there. What is hooked, and why, is said by the
packages above: `_keras/hooks.py` and `_tf/hooks.py`.
"""
