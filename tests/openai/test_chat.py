QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_a_stream_joins_to_the_whole_answer(client):
    body = {"model": "any", "messages": QUESTION, "seed": 1, "max_tokens": 8}
    whole = client.chat.completions.create(**body)
    chunks = client.chat.completions.create(**body, stream=True)
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    echoed = client.completions.create(
        model="any", prompt=["a b", "c d"], max_tokens=0, echo=True, logprobs=1
    )
    assert [choice.text for choice in echoed.choices] == ["a b", "c d"]
