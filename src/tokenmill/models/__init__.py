"""From a checkpoint to a model that runs packed steps."""
