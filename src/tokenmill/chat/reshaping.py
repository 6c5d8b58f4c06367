"""Reshapes a conversation until the model's template prints every text in it, and once.

Templates skip or refuse what their authors did not expect, each in its own way. So the template
first prints a sample: the same turns, with a numbered mark in place of each text. Where marks are
missing, remedies are tried on the sample, and those that it needs are applied to the real turns.

A late system turn must also stay late. Agents add one at each turn, and a template that gathers
them at the top would leave nothing of the conversation to the prefix cache.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby, takewhile

from tokenmill.chat.template import MARK, mark
from tokenmill.chat.turns import Call, Turn, paragraphs
from tokenmill.inputs.fields import invalid

Remedy = Callable[[list[Turn]], list[Turn]]

_RESULT_TAGS = ("<tool_response>", "</tool_response>")
"""Qwen's templates take a user's text between these for a tool's result."""


def reshaped(
    turns: list[Turn], render: Callable[[list[Turn]], str], in_words: Sequence[Remedy]
) -> list[Turn]:
    """`render` gives "" for what the template refuses. `in_words` turn tool turns into text."""
    sample = _Sample(turns, render)
    if sample.shows_once([]):
        return turns
    # The mildest come first. The last ones leave only users and assistants, taking turns.
    remedies = [
        *(_as_strings, _first_systems_joined, _later_systems_as_user_text, _opened_by_user),
        *(in_words[0], _earlier_words_apart, _words_apart, _alternating, _none_empty),
        *(_systems_as_user_text, *in_words[1:], _alternating, _none_empty),
    ]
    for is_enough in (sample.shows_once, sample.shows):
        tries = (remedies[:count] for count in range(len(remedies) + 1))
        if (needed := next(filter(is_enough, tries), None)) is not None:
            for index in reversed(range(len(needed) - 1)):
                if is_enough(fewer := needed[:index] + needed[index + 1 :]):
                    needed = fewer
            return _applied(needed, turns)
    if lost := sample.lost([]) or sample.lost(remedies):
        raise invalid(
            f"The model's chat template does not print {lost}, so the model would never see it. "
            "Move its text to a user's message."
        )
    return turns  # The template refuses them, and will say why.


def _applied(remedies: Sequence[Remedy], turns: list[Turn]) -> list[Turn]:
    return reduce(lambda result, remedy: remedy(result), remedies, turns)


class _Sample:
    def __init__(self, turns: list[Turn], render: Callable[[list[Turn]], str]) -> None:
        self._render = render
        self._sources: list[str] = []
        """For each mark, the input that its text came in."""
        self._system_marks: set[int] = set()
        self._turns = list(map(self._marked, turns))
        self._seen: list[tuple[list[Turn], Counter[int] | None]] = []

    def shows_once(self, remedies: Sequence[Remedy]) -> bool:
        """And moves no system turn from within the conversation to before it."""
        counts = self._counts(remedies) or Counter()
        if not self.shows(remedies) or max(counts.values(), default=1) > 1:
            return False
        first = min(counts.keys() - self._system_marks, default=len(self._sources))
        before = takewhile(lambda mark: mark != first, counts)  # They are in the order of the text.
        return not any(mark > first and mark in self._system_marks for mark in before)

    def shows(self, remedies: Sequence[Remedy]) -> bool:
        return self._counts(remedies) is not None and not self.lost(remedies)

    def lost(self, remedies: Sequence[Remedy]) -> str:
        """The first input that is missing from a rendering, or "" if there is no rendering."""
        if (counts := self._counts(remedies)) is None:
            return ""
        return next((source for mark, source in enumerate(self._sources) if not counts[mark]), "")

    def _counts(self, remedies: Sequence[Remedy]) -> Counter[int] | None:
        turns = _applied(remedies, self._turns)
        for seen, counts in self._seen:
            if seen == turns:
                return counts
        text = self._render(turns)
        self._seen.append((turns, Counter(map(int, MARK.findall(text))) if text else None))
        return self._seen[-1][1]

    def _marked(self, turn: Turn) -> Turn:
        """Earlier thinking gets no mark, since models are trained to go on without it."""

        def marked(text: str) -> str:
            if turn.role == "system":
                self._system_marks.add(len(self._sources))
            self._sources.append(turn.source)
            word = mark(len(self._sources) - 1)
            return word.join(_RESULT_TAGS) if text.startswith(_RESULT_TAGS) else word

        parts = [marked(part) if part and not part.isspace() else part for part in turn.parts]
        calls = [Call(call.id, call.name, {"a": marked("")}) for call in turn.calls]
        return replace(turn, parts=parts, calls=calls, reasoning=turn.reasoning[:1])


def _as_strings(turns: list[Turn]) -> list[Turn]:
    return [
        replace(turn, parts=[turn.text], has_parts=False)
        if turn.has_parts and None not in turn.parts
        else turn
        for turn in turns
    ]


def _num_first_systems(turns: list[Turn]) -> int:
    return next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))


def _first_systems_joined(turns: list[Turn]) -> list[Turn]:
    count = _num_first_systems(turns)
    return [_join(turns[:count]), *turns[count:]] if count else turns


def _later_systems_as_user_text(turns: list[Turn]) -> list[Turn]:
    count = _num_first_systems(turns)
    return turns[:count] + _systems_as_user_text(turns[count:])


def _systems_as_user_text(turns: list[Turn]) -> list[Turn]:
    """Each system turn joins the user's turns beside it, or else becomes one."""
    groups: list[list[Turn]] = []
    for turn in turns:
        pair = {groups[-1][-1].role if groups else "", turn.role}
        if pair in ({"system"}, {"system", "user"}):
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [replace(t, role="user") if t.role == "system" else t for t in map(_join, groups)]


def _opened_by_user(turns: list[Turn]) -> list[Turn]:
    """Llama 3's template takes the first turn for the user's, and Qwen 3.5's demands a question."""
    count = _num_first_systems(turns)
    first = turns[count] if count < len(turns) else None
    if first and first.role == "user" and not first.text.startswith(_RESULT_TAGS):
        return turns
    return [*turns[:count], Turn("user", [""]), *turns[count:]]


def _earlier_words_apart(turns: list[Turn]) -> list[Turn]:
    """gpt-oss's template drops the words beside a call once an answer has followed."""
    answers = (i for i, turn in enumerate(turns) if turn.role == "assistant" and not turn.calls)
    last = max(answers, default=0)
    return _words_apart(turns[:last]) + turns[last:]


def _words_apart(turns: list[Turn]) -> list[Turn]:
    def pieces(turn: Turn) -> Iterator[Turn]:
        if turn.calls and turn.text:
            yield replace(turn, calls=[], reasoning="")
            turn = replace(turn, parts=[], has_parts=False)
        yield turn

    return [piece for turn in turns for piece in pieces(turn)]


def _alternating(turns: list[Turn]) -> list[Turn]:
    """As Mistral's templates count, calls and results are no answer of the assistant's."""
    result: list[Turn] = []
    last_speaker = "assistant"
    for (role, has_calls), run in groupby(turns, lambda turn: (turn.role, bool(turn.calls))):
        if has_calls or role not in ("user", "assistant"):
            if has_calls and last_speaker == "assistant":
                result.append(Turn(last_speaker := "user", [""]))
            result += run
            continue
        if role == last_speaker:
            result.append(Turn("assistant" if role == "user" else "user", [""]))
        result.append(_join(list(run)))
        last_speaker = role
    return result


def _none_empty(turns: list[Turn]) -> list[Turn]:
    return [t if t.calls or t.parts not in ([], [""]) else replace(t, parts=[" "]) for t in turns]


def _join(turns: list[Turn]) -> Turn:
    """A turn's last text becomes the first paragraph of the next turn's, after its images."""
    parts: list[list[str] | None] = []
    for turn in turns:
        carried = parts.pop() if turn.text and parts and parts[-1] is not None else None
        for part in turn.parts:
            if part is None:
                parts.append(None)
            else:
                parts.append(carried := carried or [])
                carried.append(part)
                carried = None
    return replace(
        turns[-1],
        parts=[texts if texts is None else paragraphs(*texts) for texts in parts],
        reasoning=paragraphs(*(turn.reasoning for turn in turns)),
    )
