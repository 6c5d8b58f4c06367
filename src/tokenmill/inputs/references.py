"""What the `$ref`s in a caller's schema name. The prompt and the grammar both ask here."""

from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any
from urllib.parse import urldefrag, urljoin

from referencing import Anchor, Registry, Resource, Specification
from referencing.exceptions import Unresolvable

_MAX_KEY = 200
_MAX_ADDRESS = 1000
"""Characters. Each part of a schema holds a copy of the keys and the ids above it."""


class References:
    """Ids and anchors count wherever they stand, even under a keyword that no draft knows.

    The library's own search goes by `$schema`, and fails on the malformed parts of real schemas.
    """

    def __init__(self, root: dict[str, Any]) -> None:
        self._places: dict[int, tuple[str, str]] = {}
        """For each object, its path and its base address."""
        self._num_dynamic = Counter[str]()
        self._named = {"": root}
        # Nothing in the registry may lead back to `self`: the collector cannot see into its maps.
        self._anchors = anchors = defaultdict[int, list[Anchor[Any]]](list)
        self._index(root, "#", "")
        any_draft = Specification[Any](  # type: ignore[call-arg]
            name="any draft",
            id_of=lambda _: None,
            subresources_of=lambda _: (),
            anchors_in=lambda _, schema: reversed(anchors[id(schema)]),  # The first wins.
            maybe_in_subresource=lambda segments, resolver, subresource: resolver,
        )
        named = ((uri, any_draft.create_resource(each)) for uri, each in self._named.items())
        self._registry = Registry[Any]().with_resources(named).crawl()

    def target(self, reference: str, holder: dict[str, Any]) -> Any:
        """None if the schema has no such part. `holder` is the object that has the `$ref`."""
        # Many generators give each part an id, and still count from the root.
        for base in (self._places[id(holder)][1], *[""] * reference.startswith("#")):
            with suppress(Unresolvable, TypeError, ValueError):
                return self._registry.resolver(base).lookup(reference).contents
        return None

    def may_vary(self, dynamic_reference: str) -> bool:
        """Whether its target could depend on the way by which a validator has come to it."""
        return self._num_dynamic[dynamic_reference.partition("#")[2]] > 1

    def path_of(self, part: Any, default: str) -> str:
        return self._places.get(id(part), [default])[0]

    def _index(self, value: Any, path: str, base: str) -> None:
        if isinstance(value, dict):
            anchors = [value.get("$anchor"), value.get("$dynamicAnchor")]
            if isinstance(anchors[1], str) or value.get("$recursiveAnchor") is True:
                self._num_dynamic[str(anchors[1] or "")] += 1
            if isinstance(name := value.get("$id", value.get("id")), str):
                with suppress(ValueError):
                    address, anchor = urldefrag(name)
                    base = urljoin(base, address)[-_MAX_ADDRESS:]
                    self._named.setdefault(base, value)
                    anchors.append(anchor)
            for anchor in (each for each in anchors if isinstance(each, str)):
                found = Anchor[Any](anchor, Resource.opaque(value))  # type: ignore[call-arg]
                self._anchors[id(self._named[base])].append(found)
            self._places[id(value)] = path, base
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, dict | list):
                self._index(child, below(path, step), base)


def below(path: str, step: str | int) -> str:
    return f"{path}/{str(step).replace('~', '~0').replace('/', '~1')[:_MAX_KEY]}"
