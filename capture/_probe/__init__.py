"""Looks at a value in one call, and changes it in flight. Neither needs a session."""
