"""The files of a model's folder."""

CONFIG = "config.json"
