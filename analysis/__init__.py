"""Reading stored runs. Users reach all of it through `capture`."""
