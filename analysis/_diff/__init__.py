"""Compares two runs record by record."""
