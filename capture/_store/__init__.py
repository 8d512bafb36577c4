"""A run's files: their format (see docs/reference/format.md), and how they are written, sealed and joined."""
