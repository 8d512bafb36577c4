"""Both Keras lines: steps, modes and epochs with no callback, and taps on symbolic tensors."""
