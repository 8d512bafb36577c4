"""The transport that sends records through Ray's object store to a writer actor."""
