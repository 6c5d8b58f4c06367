"""Tokenmill: a Cog predictor that streams from its own continuous-batching engine.

The public interface is the predictor's inputs, metrics and error codes, the command line and the
settings. Every Python name in this package is internal.
"""
