"""From a checkpoint's tensors to a back end's layers."""
