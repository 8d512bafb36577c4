"""Taps on a Keras model, with no edit to it."""
