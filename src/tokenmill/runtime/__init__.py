"""The assembled service, which every entrypoint calls."""
