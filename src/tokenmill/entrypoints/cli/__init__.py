"""The `tokenmill` command, with a file for each subcommand."""
