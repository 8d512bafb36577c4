"""A run's files: their format (see docs/format.md), and how they are written, sealed and joined."""
