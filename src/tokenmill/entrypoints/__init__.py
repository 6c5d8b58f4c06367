"""The ways to call Tokenmill. Each turns its caller's request into the same inputs."""
