"""One module for each subcommand. Only the one that runs is imported, since torch is slow to."""
