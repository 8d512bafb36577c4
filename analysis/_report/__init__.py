"""The page about a run: the documents that it draws, its scripts, and the one file that holds them all."""
