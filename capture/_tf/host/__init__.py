"""What the host does for traced taps: sets their gates, and drains their records into blocks."""
