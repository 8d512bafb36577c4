"""The part of a session that runs on the host: from drained buffers to blocks for the transport."""
