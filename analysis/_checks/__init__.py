"""Finds faults of training in a stored run."""
