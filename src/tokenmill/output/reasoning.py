"""Tells a model's thinking from its answer, in a stream of text."""

from dataclasses import dataclass
from enum import Enum, auto

from tokenmill.output.stops import StopScanner


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """A turn reads `lead start THINKING end gap header ANSWER`."""

    start: str
    end: str
    headers: tuple[str, ...] = ()
    """What may stand before an answer and is no part of it. The first is the usual one."""
    footers: tuple[str, ...] = ()
    has_channels: bool = False
    """The markers are never text, so the model may think again after it has begun to answer."""
    lead: str = ""
    gap: str = ""
    """White space, like `lead`."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.end, *self.headers, *self.footers)

    @property
    def header(self) -> str:
        return self.headers[0] if self.headers else ""


class Phase(Enum):
    UNDECIDED = auto()
    """The model may yet begin to think."""
    THINKING = auto()
    ANSWER = auto()


class Kind(Enum):
    REASONING = auto()
    ANSWER = auto()
    MARKUP = auto()
    """Markers, and the white space around the thinking. Only the plain output has them."""
    END = auto()
    """The marker that ends the thinking."""


Segment = tuple[Kind, str]

_MAX_LEAD = 2
_STEP = 256
"""Characters that are scanned at once. The scan begins anew after each marker."""


@dataclass(frozen=True, slots=True)
class ReasoningOptions:
    format: ReasoningFormat
    phase: Phase
    """Where the prompt leaves the model."""
    is_expected: bool = True
    """False where nothing says that the model thinks. No white space then waits for a marker."""
    is_constrained: bool = False
    """Whether the answer obeys a grammar, and so has to be kept to the letter."""

    @property
    def may_think(self) -> bool:
        reopens = self.format.has_channels and not self.is_constrained
        return reopens or self.phase is not Phase.ANSWER


class ReasoningSplitter:
    """Feed it each token's text. The segments join to all that it was fed."""

    def __init__(self, options: ReasoningOptions) -> None:
        self.phase = options.phase
        self.num_tokens = 0
        """The tokens of thinking, without the markers' own."""
        self.num_held_tokens = 0
        """The tokens that may turn out to be the end marker's."""
        self._options, self._format = options, options.format
        self._undecided = ""
        self._space: list[str] = []
        """White space that is thinking only if more of that follows."""
        self._is_at_start = self.phase is Phase.THINKING
        self._prefix = self._format.header
        self._scanner = self._new_scanner()

    @property
    def is_done(self) -> bool:
        """Whether all further text is the answer as it stands."""
        return self.phase is Phase.ANSWER and not (self._scanner or self._is_at_start)

    def feed(self, piece: str) -> list[Segment]:
        was_thinking = self.phase is Phase.THINKING
        held = self._scanner.held + piece if self._scanner else piece
        segments: list[Segment] = []
        for start in range(0, len(piece), _STEP):
            rest = piece[start : start + _STEP]
            while rest:
                if self.phase is Phase.UNDECIDED:
                    rest = self._decide(rest, segments)
                elif self.phase is Phase.THINKING:
                    rest = self._think(rest, segments)
                else:
                    rest = self._answer(rest, segments)
        if was_thinking and self.phase is not Phase.THINKING:
            self.num_held_tokens = 0
        elif was_thinking and held and self._format.end.startswith(held):
            self.num_held_tokens += 1
        elif was_thinking:
            self.num_tokens += self.num_held_tokens + 1
            self.num_held_tokens = 0
        return segments

    def flush(self) -> list[Segment]:
        """What was held back. Nothing that follows is looked at."""
        held = self._undecided + (self._scanner.flush() if self._scanner else "")
        if self.phase is Phase.THINKING:
            self.num_tokens += self.num_held_tokens
            segments = [(Kind.REASONING if held else Kind.MARKUP, self._take_space() + held)]
        else:
            segments = [(Kind.ANSWER, held)]
        self.phase, self._scanner, self._is_at_start = Phase.ANSWER, None, False
        self._undecided = ""
        self.num_held_tokens = 0
        return segments

    def _take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space

    def _new_scanner(self) -> StopScanner | None:
        form = self._format
        if self.phase is Phase.THINKING:
            return StopScanner([form.end])
        if self.phase is Phase.UNDECIDED or self._options.is_constrained:
            return None
        markers = form.markers if form.has_channels else (*form.headers, *form.footers)
        return StopScanner(markers) if markers else None

    def _enter(self, phase: Phase) -> None:
        self.phase, self._is_at_start = phase, True
        self._scanner = self._new_scanner()

    def _decide(self, piece: str, segments: list[Segment]) -> str:
        text, start = self._undecided + piece, self._format.start
        self._undecided = ""
        lead = min(len(text) - len(text.lstrip()), _MAX_LEAD if self._options.is_expected else 0)
        if text.startswith(start, lead):
            segments.append((Kind.MARKUP, text[: lead + len(start)]))
            self._enter(Phase.THINKING)
            return text[lead + len(start) :]
        if start.startswith(text[lead:]):
            self._undecided = text
            return ""
        self._enter(Phase.ANSWER)
        self._is_at_start = self._options.is_constrained and bool(self._prefix)
        return text

    def _think(self, piece: str, segments: list[Segment]) -> str:
        scanner = self._scanner
        assert scanner
        text = scanner.feed(piece)
        if self._is_at_start:
            text = self._past_space(text, segments)
        if thought := text.rstrip():
            segments.append((Kind.REASONING, self._take_space() + thought))
        self._space.append(text[len(thought) :])
        if not scanner.has_stopped:
            return ""
        segments += [(Kind.MARKUP, self._take_space()), (Kind.END, self._format.end)]
        self._prefix = self._format.gap + self._format.header
        self._enter(Phase.ANSWER)
        return scanner.rest

    def _answer(self, piece: str, segments: list[Segment]) -> str:
        if self._options.is_constrained:
            segments.append((Kind.ANSWER, self._past_prefix(piece, segments)))
            return ""
        scanner = self._scanner
        text = scanner.feed(piece) if scanner else piece
        if self._is_at_start:
            text = self._past_space(text, segments)
        segments.append((Kind.ANSWER, text))
        if not scanner or not scanner.has_stopped:
            return ""
        marker = scanner.stop
        segments.append((Kind.END if marker == self._format.end else Kind.MARKUP, marker))
        if marker == self._format.start:
            self._enter(Phase.THINKING)
        else:
            self._scanner = self._new_scanner()
        return scanner.rest

    def _past_space(self, text: str, segments: list[Segment]) -> str:
        rest = text.lstrip()
        segments.append((Kind.MARKUP, text[: len(text) - len(rest)]))
        self._is_at_start = not rest
        return rest

    def _past_prefix(self, piece: str, segments: list[Segment]) -> str:
        """The grammar puts an exact text before the answer, and another before a tool call."""
        if not self._is_at_start:
            return piece
        text, self._undecided = self._undecided + piece, ""
        if self._prefix.startswith(text) and text != self._prefix:
            self._undecided = text
            return ""
        self._is_at_start = False
        if text.startswith(self._prefix):
            segments.append((Kind.MARKUP, self._prefix))
        return text.removeprefix(self._prefix)


def split_text(text: str, form: ReasoningFormat) -> tuple[str, str]:
    """(thinking, answer) of a whole turn."""
    splitter = ReasoningSplitter(ReasoningOptions(form, Phase.UNDECIDED))
    segments = splitter.feed(text) + splitter.flush()
    thinking, answer = (
        "".join(piece for kind, piece in segments if kind is wanted)
        for wanted in (Kind.REASONING, Kind.ANSWER)
    )
    return thinking, answer
