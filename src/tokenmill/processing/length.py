"""Counts exactly the tokens that the model would get, and refuses or shortens what is too long."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tokenmill.chat.conversation import image_urls, with_last_characters
from tokenmill.chat.prompt_format import PromptPlan
from tokenmill.errors import Code, RequestError
from tokenmill.inputs.messages import Message
from tokenmill.tokenizer.control_tokens import ControlTokens
from tokenmill.tokenizer.tokenizer import Tokenizer

ALWAYS_COUNTED = 200_000
"""Characters. Longer text is sampled first, and refused on the sample if that is too long."""
COUNTED_ON_REQUEST = 1_000_000
"""The same, for a caller who asks for the length alone."""
MAX_CHARACTERS_PER_TOKEN = 64
"""Bounds the work on text that a tokenizer all but ignores."""
_SAMPLE = 32_768
_TOKENS_PER_CUT = 4
"""Cutting a text can split a token, so each sample may count a few too many."""


@dataclass(frozen=True, slots=True)
class Counted:
    messages: Sequence[Message]
    length: int
    token_ids: list[int] | None
    """With one token for each image. None where the length is an estimate far past the limit."""


@dataclass(frozen=True, slots=True)
class PromptCounter:
    tokenizer: Tokenizer
    prompt_plan: PromptPlan
    limit: int
    image_lengths: Mapping[str, int]
    """By URL. An image that has not been read yet counts as one token."""
    always_counted: int = ALWAYS_COUNTED

    def fit(self, messages: Sequence[Message], shorten_to: int | None, dry_run: bool) -> Counted:
        """Raises E1002. With `shorten_to`, too long a prompt is first cut to about that length."""
        counted = self._count(messages)
        if counted.length <= self.limit:
            return counted
        if shorten_to is not None:
            counted = self._shorten(counted, shorten_to)
            if counted.length <= self.limit:
                return counted
        if dry_run and counted.token_ids is None:
            # Only the number in the error may differ from a real run's, and never the verdict.
            again = replace(self, always_counted=COUNTED_ON_REQUEST)._count(counted.messages)
            counted = again if again.length > self.limit else counted
        raise self._too_long(counted, was_shortened=shorten_to is not None)

    def _count(self, messages: Sequence[Message]) -> Counted:
        growth = sum(self.image_lengths.get(url, 1) - 1 for url in image_urls(messages))
        texts = [text for message in messages for text in message.texts]
        texts += [self.prompt_plan.system_prompt, self.prompt_plan.raw_template]
        if estimate := self._estimate_if_huge(texts):
            return Counted(messages, estimate + growth, None)
        rendered = self.prompt_plan.render(messages)
        # Tools and repeated slots can make the whole far longer than the messages.
        if len(rendered) > sum(map(len, texts)) + ALWAYS_COUNTED and (
            estimate := self._estimate_if_huge([ControlTokens.unquote(rendered)])
        ):
            return Counted(messages, estimate + growth, None)
        token_ids = self.prompt_plan.encode(rendered)
        return Counted(messages, len(token_ids) + growth, token_ids)

    def _estimate_if_huge(self, texts: list[str]) -> int | None:
        """Tokenizes no more than it takes to see that the texts are past the limit."""
        total = sum(map(len, texts))
        if total <= self.always_counted:
            return None
        at_least = total // MAX_CHARACTERS_PER_TOKEN
        num_characters = num_tokens = 0
        for num_cuts, sample in enumerate(_samples(texts), 1):
            num_characters += len(sample)
            num_tokens += len(self.tokenizer.encode(sample))
            if max(at_least, num_tokens - num_cuts * _TOKENS_PER_CUT) > self.limit:
                return max(at_least, num_tokens * total // num_characters)
        return None

    def _shorten(self, whole: Counted, target: int) -> Counted:
        """Drops the oldest turns, and if the newest is too long alone, the start of its text."""
        messages = whole.messages
        num_kept = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        newest = self._drop_oldest(whole, num_kept, "user", target)
        if newest.length > self.limit and any(m.role == "user" for m in messages):
            # An agent's turn is one question, and then many rounds of calls and results.
            newest = self._drop_oldest(newest, num_kept + 1, "assistant", target)
        if newest.length <= self.limit or len(newest.messages) == num_kept:
            return newest

        turn = list(newest.messages)
        sizes = {i: sum(map(len, turn[i].texts)) for i in range(num_kept, len(turn))}
        longest = max(sizes, key=sizes.__getitem__)

        def with_characters(count: int) -> Counted:
            shortened = with_last_characters(turn[longest], count + 1)
            return self._count([*turn[:longest], shortened, *turn[longest + 1 :]])

        least = with_characters(0)
        if least.length >= target:
            target = self.limit
        return _largest_within(target, with_characters, least, sizes[longest], newest.length)

    def _drop_oldest(self, whole: Counted, num_kept: int, role: str, target: int) -> Counted:
        """Keeps the first `num_kept` messages, and the rest from a message of `role` on."""
        head, rest = whole.messages[:num_kept], whole.messages[num_kept:]
        starts = [i for i, message in enumerate(rest) if message.role == role][::-1] or [0]

        def with_older(count: int) -> Counted:
            return self._count([*head, *rest[starts[count] :]])

        newest = with_older(0) if starts[0] else whole
        if newest.length > self.limit:
            return newest
        return _largest_within(target, with_older, newest, len(starts), whole.length)

    def _too_long(self, counted: Counted, was_shortened: bool) -> RequestError:
        images = sum(self.image_lengths.get(url, 1) for url in image_urls(counted.messages))
        frame = self._count([with_last_characters(message, 0) for message in counted.messages])
        template = min(frame.length, counted.length) - images
        shares = f"The template, with any system_prompt and tools, takes {template} of these tokens"
        has_unread = images and not self.image_lengths
        if images:
            shares += f", and images take {'at least ' if has_unread else ''}{images}"
        is_estimate = counted.token_ids is None
        advice = (
            "; truncate has dropped all that it can."
            if was_shortened
            else ', or set truncate to "left" to drop the oldest text.'
        )
        return RequestError(
            Code.PROMPT_TOO_LONG,
            f"Prompt length ({counted.length}) exceeds maximum input length ({self.limit}). "
            + ("The length is estimated from a part of the text. " if is_estimate else "")
            + ("The length is estimated with the images unread. " if has_unread else "")
            + f"{shares}. Cut {'about' if is_estimate else 'at least'} "
            f"{counted.length - self.limit} tokens{advice}",
        )


def _samples(texts: list[str]) -> Iterator[str]:
    """All the texts, in pieces of about one size."""
    sample = ""
    for text in texts:
        for start in range(0, len(text), _SAMPLE):
            sample += text[start : start + _SAMPLE]
            if len(sample) >= _SAMPLE:
                yield sample
                sample = ""
    yield sample


def _largest_within(
    target: int, measure: Callable[[int], Counted], best: Counted, high: int, high_length: int
) -> Counted:
    """Searches below `high` for the most that fits. `best` is `measure(0)`, returned at worst.

    Each try tokenizes a whole prompt. Interpolation needs only a few on ordinary text, and
    bisection at every third try bounds the rest.
    """
    low = num_tries = 0
    while high - low > 1 and best.length < target:
        num_tries += 1
        share = (target - best.length) / (high_length - best.length) if num_tries % 3 else 0.5
        guess = min(max(low + round(share * (high - low)), low + 1), high - 1)
        tried = measure(guess)
        if tried.length <= target:
            low, best = guess, tried
        else:
            high, high_length = guess, tried.length
    return best
