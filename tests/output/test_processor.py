"""Tokens to text: whole characters, stop strings, logprobs and faults."""

import json
import math
import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.processing.harness import deltas_of, oracle_for, processor_for, tokenizer_in, transcribe
from tests.support import tokenizers as saved
from tests.support.hub import model_folder
from tokenmill.backends.step import Token
from tokenmill.engine.generation import Generation, Update
from tokenmill.errors import Code, RequestError
from tokenmill.output.processor import OutputOptions, OutputProcessor
from tokenmill.output.stops import StopScanner

KINDS = {
    "byte-level": lambda _: model_folder(),
    "added tokens": lambda folder: saved.save_pipeline(
        folder, saved.byte_level_pipeline(added=["<think>", "  ", "é!", "鱻"])
    ),
    "byte fallback": saved.save_sentencepiece,
    "only tokenizer.model": saved.save_sentencepiece_model,
    "unigram": lambda folder: saved.save_pipeline(folder, saved.unigram_pipeline()),
    "word pieces": lambda folder: saved.save_pipeline(folder, saved.word_piece_pipeline()),
}


class Trickle:
    """A generation whose tokens come one at a time."""

    def __init__(self, token_ids, finish_reason):
        self._updates = [Update([Token(i)]) for i in token_ids] + [Update([], finish_reason)]
        self.was_cancelled = False

    def __iter__(self):
        return iter(self._updates)

    def cancel(self):
        self.was_cancelled = True


@pytest.fixture(scope="module")
def llama_2(tmp_path_factory):
    return saved.save_sentencepiece(tmp_path_factory.mktemp("llama_2"))


def texts(processor):
    return [delta.text for delta in deltas_of(processor) if delta.text]


def read(tokens, folder=None, finish_reason="length", **options):
    """`tokens` are ids or spellings. Returns the pieces, the processor and the generation."""
    folder = folder or model_folder()
    id_of = oracle_for(folder).backend_tokenizer.token_to_id
    generation = Trickle([id_of(t) if isinstance(t, str) else t for t in tokens], finish_reason)
    processor = OutputProcessor(
        OutputOptions(tokenizer_in(folder).token_bytes, **options), generation
    )
    return texts(processor), processor, generation


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hides_special", [True, False])
def test_the_stream_joins_to_the_decoding_of_the_whole(kind, hides_special, tmp_path):
    folder = KINDS[kind](tmp_path)
    oracle, ours = oracle_for(folder), tokenizer_in(folder)
    prompt = oracle.encode("one two", add_special_tokens=False)
    awkward = [oracle.encode(text, add_special_tokens=False) for text in saved.AWKWARD_TEXTS]
    hidden = ours.special_ids if hides_special else frozenset()
    draw = random.Random(0)
    for _ in range(300):
        ids = draw.choice(awkward)[draw.randrange(3) : draw.randrange(1, 40)]
        # Some are past the vocabulary, as a padded embedding table allows.
        for top in draw.choices([3, 300, ours.vocab_size + 20], k=draw.randrange(8)):
            ids.insert(draw.randint(0, len(ids)), draw.randrange(top))
        pieces, _, _ = read(ids, folder, hidden_ids=hidden)
        assert all(pieces)
        whole = oracle.backend_tokenizer.decode(prompt + ids, skip_special_tokens=hides_special)
        assert "one two" + "".join(pieces) == whole


def test_byte_tokens_come_as_whole_characters_and_a_real_replacement_mark_stays(llama_2):
    ids = oracle_for().encode("🦩鱻\ufffd")
    assert len(ids) > 3
    assert read(ids)[0] == ["🦩", "鱻", "\ufffd"]
    spelled = [f"<0x{byte:02X}>" for byte in "🦩鱻\ufffd".encode()]
    assert read(spelled, llama_2)[0] == ["🦩鱻\ufffd"]


def test_sentencepiece_keeps_the_first_space(llama_2):
    assert read(["▁three"], llama_2)[0] == [" three"]


def test_a_stop_across_tokens_ends_the_text_and_the_generation():
    pieces, processor, generation = read(["go", "ĠEN", "D", "!"], stops=("END",))
    assert pieces == ["go", " "]
    assert (processor.finish_reason, processor.num_output_tokens) == ("stop", 3)
    assert generation.was_cancelled


def test_the_stop_can_be_included():
    assert "".join(read(["go", "ĠEN", "Do"], stops=("END",), include_stop=True)[0]) == "go END"


def test_held_text_is_sent_when_the_output_ends_otherwise():
    pieces, processor, generation = read(["go", "ĠEN"], stops=("END",))
    assert ("".join(pieces), processor.finish_reason) == ("go EN", "length")
    assert not generation.was_cancelled


def test_text_before_a_stop_in_the_same_token_is_sent(tmp_path):
    saved.save_pipeline(tmp_path, saved.byte_level_pipeline(added=["!\n"]))
    assert read(["!\n", "a"], tmp_path, stops=("\n",))[0] == ["!"]


def test_a_stop_in_byte_tokens_ends_the_output_at_once(llama_2):
    pieces, processor, _ = read(["▁one", *["<0x0A>"] * 9], llama_2, stops=("\n\n",))
    assert (pieces, processor.num_output_tokens) == ([" one"], 3)


def test_stops_wait_for_the_minimum():
    pieces, processor, _ = read(["a", ",", "b", ",", "c", ",", "d"], stops=(",",), min_tokens=4)
    assert ("".join(pieces), processor.num_output_tokens) == ("a,b,c", 6)


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_the_first_stop_is_found_however_the_text_is_cut(pieces, stops):
    text = "".join(pieces)
    ends = [(text.find(s) + len(s), text.find(s)) for s in stops if s in text]
    scanner, sent = StopScanner(stops), ""
    for piece in pieces:
        sent += "" if scanner.has_stopped else scanner.feed(piece)
    held = scanner.flush()
    assert sent + held == (text[: min(ends)[1]] if ends else text)
    assert any(stop.startswith(held) for stop in stops)


@pytest.mark.parametrize("token", ["a", "ð"], ids=["half a stop", "never a whole character"])
def test_nothing_piles_up_over_a_long_output(token):
    """Work that is quadratic in the output needs the output to be kept."""
    options = OutputOptions(tokenizer_in(model_folder()).token_bytes, stops=("aaab", "\ufffdb"))
    generation = Trickle([oracle_for().convert_tokens_to_ids(token)] * 20_000, "length")
    tracemalloc.start()
    length = sum(len(delta.text) for delta in deltas_of(OutputProcessor(options, generation)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert length == 20_000
    assert peak < 10_000


def smol_transcript(*events, **options):
    cancels = []
    generation = Generation(cancels.append)
    for event in events:
        generation.deliver(event)
    token_bytes = tokenizer_in(model_folder()).token_bytes
    return OutputProcessor(OutputOptions(token_bytes, **options), generation), generation, cancels


def test_waiting_tokens_come_as_one_piece_and_nothing_past_a_stop_is_counted():
    tokens = [Token(i, -1.0) for i in oracle_for().encode("one two, three")]
    processor, _, _ = smol_transcript(Update(tokens, "length"), stops=(",",), logprobs=True)
    assert texts(processor) == ["one two"]
    assert processor.finish_reason == "stop"
    assert [entry["token"] for entry in processor.logprobs] == ["one", " two", ","]


def test_logprobs_survive_json():
    lead_byte = oracle_for().convert_tokens_to_ids("ð")
    token = Token(2, -0.5, ((lead_byte, -math.inf),))
    processor, _, _ = smol_transcript(
        Update([token], "eos"), logprobs=True, hidden_ids=frozenset([2])
    )
    assert texts(processor) == []
    top = [{"token": "\\xf0", "id": lead_byte, "logprob": -9999.0}]
    expected = [{"token": "<|im_end|>", "id": 2, "logprob": -0.5, "top": top}]
    assert json.loads(json.dumps(processor.logprobs, allow_nan=False)) == expected


def test_the_engine_s_error_passes_through_after_the_text_so_far():
    error = RequestError(Code.OUT_OF_MEMORY, "No room.")
    pieces = deltas_of(smol_transcript(Update([Token(oracle_for().encode("a")[0])]), error)[0])
    assert next(pieces).text == "a"
    with pytest.raises(RequestError) as caught:
        next(pieces)
    assert caught.value is error


@pytest.mark.parametrize("held", ["ð", "Ġtwo"], ids=["half a character", "half a stop"])
def test_a_cancel_leaves_a_prefix_of_the_whole_answer(held):
    tokens = [Token(i) for i in oracle_for().convert_tokens_to_ids(["one", held])]
    processor, _, _ = smol_transcript(Update(tokens, "cancelled"), stops=(" two three",))
    assert texts(processor) == ["one"]
    assert processor.finish_reason == "cancelled"


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"stop_sequences": "<|im_start|>,end"}, ("go en", "stop", 3)),
        ({"stop_sequences": "<|im_start|>", "output_special_tokens": True}, ("go en", "stop", 3)),
        (
            {"stop_sequences": "<|im_start|>", "include_stop_sequence": True},
            ("go en<|im_start|>", "stop", 3),
        ),
        ({"stop_sequences": "<|im_start|>", "min_tokens": 3}, ("go en!", "eos", 5)),
        ({"stop_sequences": "<|im_end|>"}, ("go en!", "eos", 5)),
    ],
)
def test_a_stop_that_spells_a_control_token(inputs, expected):
    order = processor_for().validate({"prompt": "Hi"} | inputs)
    text, processor = transcribe(order, oracle_for().encode("go en<|im_start|>!<|im_end|>"))
    assert (text, processor.finish_reason, processor.num_output_tokens) == expected
