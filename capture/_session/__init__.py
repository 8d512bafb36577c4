"""Puts the parts of a session together."""
