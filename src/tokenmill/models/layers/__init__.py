"""The blocks that families are made of. Each reads its own config keys and tensors."""
