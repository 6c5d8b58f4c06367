"""Predictions through the whole service, without HTTP."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings


@contextmanager
def serving(folder, **settings):
    service = Service(folder, Settings(kv_cache_tokens=2048, **settings))
    try:
        yield service
    finally:
        service.close()


def ask(service, **inputs):
    prediction = Prediction(service)
    order = prediction.validate({"temperature": 0, "max_tokens": 8, "logprobs": 0} | inputs)
    text = "".join(prediction.stream(order))
    entries = prediction.metrics.get("logprobs", [])
    return SimpleNamespace(
        text=text,
        prompt_ids=list(order.request.token_ids),
        ids=[entry["id"] for entry in entries],
        logprobs=[entry["logprob"] for entry in entries],
        finish_reason=prediction.metrics["finish_reason"],
        num_cached=prediction.metrics["cached_token_count"],
    )


def oracle_inputs(processor, pictures, prompt):
    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": prompt}]
    chat = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(images=pictures, text=text, return_tensors="pt")


def oracle_scores(model, inputs, output_ids):
    """transformers' log probabilities at each step of an output: `[steps, vocabulary]`."""
    token_ids = torch.cat([inputs["input_ids"], torch.tensor([output_ids[:-1]]).long()], dim=1)
    with torch.no_grad():
        logits = model(input_ids=token_ids, pixel_values=inputs["pixel_values"]).logits
    return logits[0, -len(output_ids) :].float().log_softmax(-1)
