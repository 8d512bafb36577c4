"""The ways from a session to a store."""
