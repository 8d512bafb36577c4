"""Reading a run. `run` is the interface, `catalog` queries the index, and `selection` reads values."""
