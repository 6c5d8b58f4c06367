"""Drafts the next tokens by finding the latest ones earlier in the prompt or the output."""

from tokenmill.engine.sequence import Sequence

_MAX_DRAFT = 15
_MAX_CAUTION = 8
_ESTIMATED = 4
_LONG_GRAM = 4
_INDEXED_AT_ONCE = 4096
"""Spreads the indexing of a very long prompt over steps, so that no reader feels it."""


class NgramProposer:
    """The longer the match, the longer the draft. Each miss asks for a longer match."""

    def __init__(self) -> None:
        self._indexes: dict[Sequence, _NgramIndex] = {}

    def estimate(self, sequences: list[Sequence], num_decodes: int) -> list[int]:
        return list(map(len, self.propose(sequences, _ESTIMATED, num_decodes)))

    def propose(self, sequences: list[Sequence], limit: int, num_decodes: int) -> list[list[int]]:
        for sequence in sequences:
            if sequence not in self._indexes:
                self._indexes[sequence] = _NgramIndex(sequence.tokens)
        return [self._indexes[sequence].propose(limit) for sequence in sequences]

    def observe(self, sequence: Sequence, num_accepted: int) -> None:
        self._indexes[sequence].observe(num_accepted)

    def record(self, num_decodes: int, num_rows: int, seconds: float) -> None:
        """Its drafts cost too little for time to matter."""

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)


class _NgramIndex:
    def __init__(self, tokens: list[int]) -> None:
        """`tokens` may grow."""
        self._tokens = tokens
        self._num_indexed = _LONG_GRAM
        self._followers: dict[int, int] = {}
        """From the hash of a run of tokens to the place after its latest occurrence."""
        self._distance = 0
        """How far back the last match was."""
        self._caution = 1

    def propose(self, limit: int) -> list[int]:
        tokens = self._tokens
        end = len(tokens)
        self._index(min(end, self._num_indexed + _INDEXED_AT_ONCE))
        places = (
            end - self._distance,
            self._followers.get(hash(tuple(tokens[-_LONG_GRAM:])), end),
            self._followers.get(hash(tuple(tokens[-2:])), end),
        )
        place = max(places, key=self._match_length)
        self._distance = end - place
        draft: list[int] = []
        for index in range(place, place + min(limit, self._draft_length(place))):
            token = tokens[index] if index < end else draft[index - end]
            if token < 0:
                break
            draft.append(token)
        return draft

    def observe(self, num_accepted: int) -> None:
        change = -num_accepted if num_accepted else 1
        self._caution = min(max(self._caution + change, 1), _MAX_CAUTION)

    def _draft_length(self, place: int) -> int:
        return min(self._match_length(place) - self._caution, _MAX_DRAFT)

    def _match_length(self, place: int) -> int:
        tokens = self._tokens
        if place >= len(tokens):
            return 0
        longest = min(place, _MAX_DRAFT + _MAX_CAUTION)
        length = 0
        while length < longest and tokens[place - 1 - length] == tokens[-1 - length]:
            length += 1
        return length

    def _index(self, end: int) -> None:
        first = self._num_indexed
        if first >= end:
            return
        # Zipped, these give the run of tokens before each place without a loop in Python.
        columns = [self._tokens[first - back : end - back] for back in range(_LONG_GRAM, 0, -1)]
        for grams in zip(*columns, strict=True), zip(*columns[-2:], strict=True):
            self._followers.update(zip(map(hash, grams), range(first, end), strict=True))
        self._num_indexed = end
