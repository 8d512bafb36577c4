"""The parts of an open session that need no TensorFlow."""
