"""A file of requests, answered into a file of results that survives any interruption."""
