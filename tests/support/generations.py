"""Reading what an engine gives."""


def drain(generation):
    """All tokens, and why they ended."""
    updates = list(generation)
    return [token for update in updates for token in update.tokens], updates[-1].finish_reason


def ids_of(generation):
    return [token.id for token in drain(generation)[0]]
