"""Files for `tokenmill batch`."""

import json

# The cache's state is as much a matter of timing as the clock is.
_VARYING = {"time_to_first_token", "tokens_per_second", "cached_token_count"}
_VARYING |= {"created", "prompt_tokens_details"}
_VARYING |= {"made_by"}  # Only the output file adds it.


def openai_line(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def mixed_lines(count, max_tokens=8):
    """Seeded, in both formats, with a bad line in every ten."""
    for seed in range(count):
        options = {"seed": seed, "max_tokens": 1 + seed % max_tokens}
        if seed % 10 == 3:
            yield {"prompt": "Hi", "temperature": "hot"}
        elif seed % 10 == 7:
            yield openai_line(f"c{seed}", messages=[{"role": "user", "content": "é"}], **options)
        else:
            yield {"prompt": f"Line {seed}", **options}


def write_lines(path, lines):
    texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    path.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
    return path


def without_timings(text):
    def steady(fields):
        is_completion = "choices" in fields
        return {k: v for k, v in fields.items() if k not in _VARYING | {is_completion and "id"}}

    return [json.loads(line, object_hook=steady) for line in text.splitlines()]


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0
