"""A hint that cannot be followed does not fail its request. The operator hears of it once."""

import logging
from functools import cache

log = logging.getLogger(__name__)


@cache
def ignore_hint(name: str) -> None:
    """`name` must be our own text, since each is remembered and logged."""
    log.info("Ignoring %s, in this request and in later ones.", name)
