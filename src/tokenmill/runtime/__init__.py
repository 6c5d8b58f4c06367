"""The assembled service, which every front door calls."""
