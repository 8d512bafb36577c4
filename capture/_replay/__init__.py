"""Runs a kept step again, and finds the op that made its first bad value."""
