"""Taps in TensorFlow: what they trace, and how the host gets their records."""
