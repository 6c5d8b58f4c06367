"""Imported by the process that forks the others, so it is apart from the tests."""

from tokenmill.grammar import masks


def index_vocabulary(limits, *arguments):
    vars(masks).update(limits)
    return masks.index_vocabulary(*arguments)
