"""The part of a tap that runs on the device: what is traced, and the buffer that it writes to."""
