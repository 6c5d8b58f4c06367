"""A caller's raw inputs to a request that the engine can serve, or to a coded error."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from cachetools import LRUCache

from tokenmill.chat.conversation import conversation_of, image_urls, prompt_required
from tokenmill.chat.end_of_turn import with_end_of_turn
from tokenmill.chat.prompt_format import PromptFormat, PromptPlan
from tokenmill.engine.request import EMBEDDED, AdapterRequest, Request
from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.grammar.calls import offered_tools
from tokenmill.grammar.checks import SchemaChecks, Validators
from tokenmill.grammar.compiler import Compiler
from tokenmill.inputs.combinations import (
    check_combinations,
    check_token_ids,
    resolve,
    sampling_of,
    seed_of,
)
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.messages import Message
from tokenmill.inputs.schema import Inputs, read_inputs
from tokenmill.output.processor import OutputOptions
from tokenmill.processing.answer_length import DEFAULT_MAX_TOKENS, AnswerLength
from tokenmill.processing.caller import Caller
from tokenmill.processing.generation_config import GenerationConfig, parse_generation_config
from tokenmill.processing.length import PromptCounter
from tokenmill.processing.output_plan import OutputPlanner
from tokenmill.processing.token_rules import TokenRules
from tokenmill.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.lora.loras import LoadedLora, Loras
    from tokenmill.media.media import Media, Picture

Cancelled = Callable[[], bool]

_MAX_ADAPTED = 8


@dataclass(frozen=True, slots=True)
class Limits:
    context_length: int
    """What the engine really serves."""
    max_input_tokens: int
    vocab_size: int
    """The model's, which may differ from the tokenizer's."""


@dataclass(frozen=True, slots=True)
class ValidatedRequest:
    requests: tuple[Request, ...]
    """One for each answer. They differ in their seeds."""
    output: OutputOptions
    output_format: Literal["text", "json", "jsonl"]
    is_raw: bool
    """Whether the caller wrote the model's prompt itself, in place of a chat."""
    dry_run: bool
    """A dry run's request is only to be counted: its images have no embeddings."""
    must_answer: bool = False
    """Whether its length is our choice, so that thinking with no answer is an error."""
    num_reported: int = 0
    """The most tokens and alternatives that its log probabilities can describe."""
    schemas: SchemaChecks | None = None
    lora: LoadedLora | None = None
    """Held here, so that it counts towards the adapters' memory until the request is gone."""

    @property
    def request(self) -> Request:
        return self.requests[0]

    def sharing(self, other: ValidatedRequest) -> ValidatedRequest:
        """For another prompt with the same options, so that many hold the large ones once."""
        requests, sampling = self.requests, other.request.sampling
        if sampling == self.request.sampling:
            requests = tuple(replace(each, sampling=sampling) for each in requests)
        schemas = other.schemas if other.schemas == self.schemas else self.schemas
        return replace(self, requests=requests, schemas=schemas)


class InputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        limits: Limits,
        media: Media,
        loras: Loras | None = None,
        generation: GenerationConfig | None = None,
    ) -> None:
        self._loras = loras
        self._limits = limits
        self._max_input_tokens = min(limits.max_input_tokens, limits.context_length - 1)
        self._media = media
        self._validators = Validators()
        self._served_tokenizer = tokenizer
        self._adapted: LRUCache[tuple[object, ...], Self] = LRUCache(_MAX_ADAPTED)
        self._lock = threading.Lock()
        self._adopt(tokenizer, generation or GenerationConfig())

    def _adopt(self, tokenizer: Tokenizer, generation: GenerationConfig) -> None:
        """Sets all that an adapter's own files can change."""
        self._generation = generation
        media, vocab_size = self._media, self._limits.vocab_size
        self._tokenizer = tokenizer = with_end_of_turn(tokenizer)
        self._format = PromptFormat(tokenizer, media.image_token_id, media.image_margin)
        self._end_ids = tuple(i for i in tokenizer.end_ids if i < vocab_size)
        self._rules = TokenRules(self._generation, vocab_size, self._end_ids)
        self._compiler = Compiler(tokenizer, vocab_size, self._end_ids, self._format.markup_ids)
        self._planner = OutputPlanner(
            tokenizer, self._format, self._compiler, self._validators, vocab_size
        )

    def _for_adapter(self, lora: LoadedLora | None) -> Self:
        """An adapter gets the template and the generation config that it was saved with."""
        served = self._served_tokenizer
        templates = (lora and lora.chat_templates) or served.chat_templates
        if not lora or (templates == served.chat_templates and not lora.generation_config):
            return self
        key = (lora.generation_config, *templates.items())
        with self._lock:
            if other := self._adapted.get(key):
                return other
        other, generation = copy(self), self._generation
        tokenizer = served.with_templates(templates)
        try:
            if lora.generation_config:
                generation = parse_generation_config(lora.generation_config)
                own_ends = (i for i in generation.eos_token_id if i >= 0)
                tokenizer.end_ids = tuple(dict.fromkeys((*served.end_ids, *own_ends)))
            other._adopt(tokenizer, generation)
        except SetupError as error:
            raise RequestError(Code.BAD_LORA, f"lora cannot be served. {error}") from None
        with self._lock:
            return self._adapted.setdefault(key, other)

    def warm_up(self) -> None:
        """Otherwise the first constraint waits for its processes, and pauses every other thread."""
        self._compiler.warm_up()
        self._validators.warm_up()

    def close(self) -> None:
        self._validators.close()
        self._compiler.close()

    def validate(
        self,
        raw: Mapping[str, object],
        cancelled: Cancelled = lambda: False,
        caller: Caller = Caller(),  # noqa: B008 (it is frozen)
        defaults: Mapping[str, Any] | None = None,
        turns: AbstractContextManager[object] | None = None,
    ) -> ValidatedRequest:
        """Blocks, and is safe on any thread. A missing key or None takes the default.

        `defaults` are an entrypoint's own, and give way to the model's. `turns` is held while it
        computes, and not while it waits for a grammar, an adapter or an image.

        Raises `RequestError`, or `concurrent.futures.CancelledError` once `cancelled` is true.
        """
        pending = _Pending(time.monotonic(), cancelled, turns or nullcontext())
        with pending.turn():
            inputs, lora = read_inputs(raw), None
        if inputs.lora and self._loras and self._loras.is_installed(inputs.lora):
            with pending.until_overdue(inputs) as unwanted:
                lora = self._lora(inputs, unwanted)
        return self._for_adapter(lora)._validate(inputs, defaults or {}, lora, caller, pending)

    def _validate(
        self,
        inputs: Inputs,
        defaults: Mapping[str, Any],
        lora: LoadedLora | None,
        caller: Caller,
        pending: _Pending,
    ) -> ValidatedRequest:
        """Cheap checks come first; then the constraint, a download, the images, and the tower."""
        filling = {**defaults, **self._generation.inputs}
        default_length = filling.pop("max_tokens", DEFAULT_MAX_TOKENS)
        inputs = resolve(inputs, filling)
        check_combinations(inputs)
        length = AnswerLength(inputs, self._generation, self._limits.context_length, default_length)
        sampling = sampling_of(inputs, self._limits.vocab_size)
        check_token_ids("stop_token_ids", inputs.stop_token_ids, self._limits.vocab_size)
        cache_scope = caller.cache_scope(inputs.cache_salt)
        shorten_to = None
        if inputs.truncate == "left":
            shorten_to = min(self._max_input_tokens, length.longest_cut_prompt)

        spans, messages = [], list[Message]()
        with pending.turn():
            prompt_plan = self._format.plan(inputs, offered_tools(inputs))
            if inputs.prompt_embeds is not None:
                spans.append(self._media.read_embeds(inputs.prompt_embeds, self._max_input_tokens))
                token_ids = [EMBEDDED] * spans[0].end
            elif inputs.prompt_token_ids:
                token_ids = self._given_tokens(inputs.prompt_token_ids, shorten_to)
            else:
                messages = conversation_of(inputs)
                if image_urls(messages):
                    self._media.require_vision()
                messages, token_ids = self._tokenize(
                    prompt_plan, messages, {}, shorten_to, inputs.dry_run
                )
        length.room_after(len(token_ids))

        output, new_matcher, schemas = self._planner.plan(
            inputs,
            prompt_plan,
            token_ids,
            self._generation.stop_strings,
            pending.cancelled,
            caller.name,
            cache_scope,
        )

        with pending.until_overdue(inputs) as unwanted:
            lora = lora or self._lora(inputs, unwanted, cache_scope)
        if urls := image_urls(messages):
            with pending.until_overdue(inputs) as unwanted:
                read = self._media.read_images(urls, unwanted, cache_scope)
                pictures = dict(zip(urls, read, strict=True))
                messages, token_ids = self._tokenize(
                    prompt_plan, messages, pictures, shorten_to, inputs.dry_run
                )
                shown = [pictures[url] for url in image_urls(messages)]
                token_ids, placed = self._place(token_ids, shown)
                length.room_after(len(token_ids))
                for picture, start in () if inputs.dry_run else placed:
                    spans += self._media.embed(picture, start, unwanted)

        lengths = length.settle(len(token_ids), output.reasoning, prompt_plan.thinking.max_tokens)
        output = replace(output, min_tokens=lengths.min_tokens)
        prompt = tuple(token_ids)
        sampling, new_sampling = self._rules.apply(sampling, prompt)
        request = Request(
            token_ids=prompt,
            max_tokens=lengths.max_tokens,
            min_tokens=lengths.min_tokens,
            end_token_ids=(*self._end_ids, *sorted(output.stop_token_ids)),
            sampling=sampling,
            seed=seed_of(inputs),
            deadline=pending.deadline(inputs),
            logprobs=inputs.logprobs,
            prompt_logprobs=(inputs.logprobs or 0) if inputs.prompt_logprobs else None,
            spans=tuple(spans),
            new_matcher=self._planner.with_budget(new_matcher, output, lengths.max_thinking),
            free_tokens=0 if new_matcher else lengths.max_thinking or 0,
            new_sampling=new_sampling,
            adapter=AdapterRequest(lora.prepared, lora.digest, inputs.lora_scale) if lora else None,
            cache_scope=cache_scope,
            group=caller.group,
        )
        others = (replace(request, seed=request.seed + i) for i in range(1, inputs.n))
        is_raw = any(
            (inputs.prompt_template, inputs.prompt_token_ids, inputs.prompt_embeds, inputs.suffix)
        )
        return ValidatedRequest(
            (request, *others),
            output,
            inputs.output_format,
            is_raw,
            inputs.dry_run,
            inputs.max_tokens is None and inputs.output_format == "text" and not is_raw,
            lengths.num_reported,
            schemas,
            lora,
        )

    def _lora(self, inputs: Inputs, cancelled: Cancelled, scope: bytes = b"") -> LoadedLora | None:
        if inputs.lora is None:
            lora = self._loras.default if self._loras else None
        elif self._loras:
            lora = self._loras.get(inputs.lora, cancelled, scope)
        else:
            raise RequestError(Code.LORA_NOT_FOUND, "lora names an adapter, and there is none.")
        if inputs.lora_scale != 1 and self._loras and self._loras.changes_the_base:
            raise invalid(
                "lora_scale cannot scale this model's adapter, a part of which is in its weights. "
                "Leave it out."
            )
        if lora is None and inputs.lora_scale != 1:
            raise invalid("lora_scale has no adapter to scale. Set lora, or leave it out.")
        return lora if inputs.lora_scale else None

    def _given_tokens(self, token_ids: list[int], shorten_to: int | None) -> list[int]:
        check_token_ids("prompt_token_ids", token_ids, self._limits.vocab_size)
        length, limit = len(token_ids), self._max_input_tokens
        if length <= limit:
            return token_ids
        if shorten_to is None:
            raise RequestError(
                Code.PROMPT_TOO_LONG,
                f"Prompt length ({length}) exceeds maximum input length ({limit}). Cut at least "
                f'{length - limit} tokens, or set truncate to "left" to drop the oldest.',
            )
        start = list(self._tokenizer.start_ids)
        kept = start if token_ids[: len(start)] == start and len(start) < shorten_to else []
        return kept + token_ids[len(kept) - max(shorten_to, 1) :]

    def _tokenize(
        self,
        prompt_plan: PromptPlan,
        messages: Sequence[Message],
        pictures: Mapping[str, Picture],
        shorten_to: int | None,
        dry_run: bool,
    ) -> tuple[list[Message], list[int]]:
        """The messages that fit, and their tokens with one for each image."""
        lengths = {url: len(picture.token_ids) for url, picture in pictures.items()}
        counter = PromptCounter(self._tokenizer, prompt_plan, self._max_input_tokens, lengths)
        counted = counter.fit(messages, shorten_to, dry_run)
        if not (token_ids := counted.token_ids):
            raise prompt_required()
        if max(token_ids) >= self._limits.vocab_size:
            raise invalid(
                f"The prompt holds token {max(token_ids)}, but the model has embeddings for only "
                f"{self._limits.vocab_size} tokens. Leave it out."
            )
        image_token_id = self._media.image_token_id
        num_places = 0 if image_token_id is None else token_ids.count(image_token_id)
        if num_places != (num_images := len(image_urls(counted.messages))):
            advice = (
                f"Write one {self._format.image_spelling} for each image in prompt_template."
                if prompt_plan.raw_template
                else "Put each image in a user's message."
            )
            raise invalid(
                f"The prompt's places for images ({num_places}) differ from the number of images "
                f"({num_images}). {advice}"
            )
        return list(counted.messages), token_ids

    def _place(
        self, token_ids: list[int], pictures: list[Picture]
    ) -> tuple[list[int], list[tuple[Picture, int]]]:
        """Puts each picture's tokens in the place of its one, and says where they start."""
        expanded: list[int] = []
        placed: list[tuple[Picture, int]] = []
        for token_id in token_ids:
            if token_id == self._media.image_token_id:
                picture = pictures[len(placed)]
                placed.append((picture, len(expanded)))
                expanded += picture.token_ids
            else:
                expanded.append(token_id)
        return expanded, placed


@dataclass(frozen=True, slots=True)
class _Pending:
    """A request that is being validated."""

    arrival: float
    cancelled: Cancelled
    turns: AbstractContextManager[object]

    def deadline(self, inputs: Inputs) -> float | None:
        return None if inputs.time_limit is None else self.arrival + inputs.time_limit

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self.turns:
            if self.cancelled():
                raise CancelledError
            yield

    @contextmanager
    def until_overdue(self, inputs: Inputs) -> Iterator[Cancelled]:
        """Leaves the block at the deadline. The engine ends an overdue request unread."""
        deadline = None if inputs.dry_run else self.deadline(inputs)

        def is_overdue() -> bool:
            return deadline is not None and time.monotonic() >= deadline

        try:
            yield lambda: self.cancelled() or is_overdue()
        except CancelledError:
            if self.cancelled() or not is_overdue():
                raise
