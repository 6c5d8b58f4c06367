# ruff: noqa: E501, B008
# mypy: allow-subclassing-any, allow-untyped-decorators
"""The Cog surface: typed inputs in, text out.

`cog build` reads this file without running it, so defaults and descriptions are plain literals.
Ranges are checked by Tokenmill and not declared here: Cog would answer 422 in place of a coded error.
"""

import sys
from pathlib import Path
from typing import Any

import cog  # type: ignore[import-untyped]
from cog import BaseRunner, ConcatenateIterator, Input

# An image holds the source but does not install it.
sys.path.insert(0, str(Path(__file__).parent / "src"))

from tokenmill.entrypoints.cog.worker import Worker, forget_defaults


class Predictor(BaseRunner):
    def setup(self, weights: Any = None) -> None:
        self._worker = Worker(weights)
        forget_defaults(Predictor.run)

    def healthcheck(self) -> bool:
        return self._worker.is_healthy()

    @cog.streaming
    @cog.concurrent(max=64)
    async def run(
        self,
        # Written by `python -m scripts.write_signatures`, from inputs/schema.py.
        prompt: str = Input(default="", description="The text to answer or continue."),
        system_prompt: str = Input(
            default="", description="Instructions that go before the prompt."
        ),
        prompt_template: str | None = Input(
            default=None,
            description="Replaces the model's chat template. {prompt} and {system_prompt} are filled in, and control tokens in the template are real.",
        ),
        messages: str | list[dict[str, Any]] | None = Input(
            default=None,
            description="An OpenAI-style chat, with text and image_url parts. Use it instead of prompt.",
        ),
        image: str | list[str] | None = Input(
            default=None, description="One or several http(s) or data: URLs, for a vision model."
        ),
        prompt_embeds: str | None = Input(
            default=None,
            description="Base64 of one (tokens, hidden_size) tensor, from torch.save or safetensors. Use it instead of prompt, where the server allows it.",
        ),
        max_tokens: int | None = Input(
            default=None,
            description="The most tokens to generate. Unset, it is the model's own default or 512, with more room for thinking. Shrinks to fit the context.",
        ),
        min_tokens: int | None = Input(
            default=None, description="The fewest tokens to generate. 0 or -1 is off."
        ),
        temperature: float = Input(
            default=0.7,
            description="Higher is more random. 0 always takes the best token. As with the next six inputs, the model's own value replaces this default.",
        ),
        top_p: float = Input(
            default=0.95,
            description="Samples from the best tokens that together have this probability, from 0 to 1.",
        ),
        top_k: int = Input(
            default=0, description="Samples from this many of the best tokens. 0 or -1 is off."
        ),
        min_p: float = Input(
            default=0.0,
            description="Drops tokens less probable than this share of the best token, from 0 to 1.",
        ),
        presence_penalty: float = Input(
            default=0.0, description="Lowers the logit of each token that is already in the output."
        ),
        frequency_penalty: float = Input(
            default=0.0, description="Lowers a token's logit for each time it is in the output."
        ),
        repetition_penalty: float = Input(
            default=1.0,
            description="Above 1, discourages tokens that are in the prompt or the output. 1 is off.",
        ),
        stop_sequences: str | list[str] | None = Input(
            default=None,
            description="Ends the output before any of these: comma-separated text, or a list of exact strings.",
        ),
        include_stop_sequence: bool = Input(
            default=False, description="Keeps the stop sequence in the output."
        ),
        output_special_tokens: bool = Input(
            default=False, description="Keeps control tokens in the output."
        ),
        seed: int | None = Input(
            default=None,
            description="Makes sampling repeatable: exactly so on the CPU kernels and in batch-invariant mode. If unset, one is drawn and reported in the metrics.",
        ),
        truncate: str = Input(
            default="off",
            description="off refuses a prompt that is too long. left drops its oldest text, or a chat's oldest turns. For texts, right drops the end.",
        ),
        time_limit: float | None = Input(
            default=None, description="Ends the output after this many seconds, and keeps it."
        ),
        json_schema: str | dict[str, Any] | None = Input(
            default=None, description="A JSON Schema that the output obeys."
        ),
        regex: str | None = Input(
            default=None, description="A regular expression that the whole output matches."
        ),
        choices: str | list[str] | None = Input(
            default=None, description="A list of strings. The output is exactly one of them."
        ),
        tools: str | list[dict[str, Any]] | None = Input(
            default=None,
            description="OpenAI-style functions that the model may call. As text, calls end the output in one line of JSON.",
        ),
        tool_choice: str | dict[str, Any] = Input(
            default="auto", description="auto, none, required, or the function that must be called."
        ),
        logprobs: int | None = Input(
            default=None,
            description="Reports each output token's log probability in the metrics, with 0 to 20 alternatives.",
        ),
        prompt_logprobs: bool = Input(
            default=False, description="Reports each prompt token's log probability in the metrics."
        ),
        dry_run: bool = Input(
            default=False, description="Validates and counts the prompt, and generates nothing."
        ),
        output_format: str = Input(
            default="text",
            description="text is the answer alone. json is one OpenAI completion object, with tool calls, reasoning, logprobs and usage. jsonl is a line for each chunk of its stream.",
        ),
        n: int = Input(
            default=1,
            description="How many answers, up to 16. Needs the output_format json or jsonl.",
        ),
        logit_bias: str | dict[str, Any] | None = Input(
            default=None,
            description="From token id to a number from -100 to 100 that is added to its logit.",
        ),
        stop_token_ids: str | list[int] | None = Input(
            default=None, description="Ends the output before any of these tokens."
        ),
        prompt_token_ids: str | list[int] | None = Input(
            default=None, description="The prompt's token ids. Use it instead of prompt."
        ),
        continue_final_message: bool = Input(
            default=False, description="Goes on from the last message, which is the assistant's."
        ),
        parallel_tool_calls: bool = Input(
            default=True, description="Lets the model call several tools in one answer."
        ),
        reasoning_effort: str | None = Input(
            default=None,
            description="How much a reasoning model thinks: none, low, medium or high. Other models ignore it.",
        ),
        max_reasoning_tokens: int | None = Input(
            default=None,
            description="Closes the thinking after this many tokens, and the answer follows.",
        ),
        chat_template_kwargs: str | dict[str, Any] | None = Input(
            default=None, description="Variables for the chat template, such as enable_thinking."
        ),
        lora: str | None = Input(
            default=None,
            description="The name of an installed LoRA adapter or, where the server allows it, a Hugging Face id or an https URL.",
        ),
        lora_scale: float = Input(
            default=1.0, description="Multiplies the adapter's effect. 0 is the base model."
        ),
        suffix: str = Input(
            default="",
            description="The text after the answer, for a code model that can fill in the middle.",
        ),
        cache_salt: str | None = Input(
            default=None,
            description="A secret of yours. Requests share cached prompts and pictures only if theirs are equal.",
        ),
        texts: str | list[str] | None = Input(
            default=None,
            description="For an embedding model or a reranker: one text or a list. Use it instead of prompt.",
        ),
        query: str | None = Input(
            default=None, description="For a reranker: what the texts are ranked for."
        ),
        dimensions: int | None = Input(
            default=None, description="Keeps only this many of an embedding's first numbers."
        ),
        prompt_name: str | None = Input(
            default=None,
            description="Which of an embedding model's own prompts goes before each text, such as query.",
        ),
        max_new_tokens: int | None = Input(
            default=None, description="Another name for max_tokens."
        ),
        max_completion_tokens: int | None = Input(
            default=None, description="OpenAI's name for max_tokens."
        ),
        min_new_tokens: int | None = Input(
            default=None, description="Another name for min_tokens."
        ),
        stop: str | list[str] | None = Input(
            default=None,
            description="OpenAI's name for stop_sequences: one exact string, or a list of them.",
        ),
        response_format: str | dict[str, Any] | None = Input(
            default=None, description="OpenAI's way to give json_schema."
        ),
    ) -> ConcatenateIterator[str]:
        inputs = {name: value for name, value in locals().items() if name != "self"}
        # No `yield` here: Cog holds back an async generator's items until the end.
        return await self._worker.predict(inputs)
