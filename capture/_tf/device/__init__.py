"""What a tap traces, and the resources that it writes to."""
