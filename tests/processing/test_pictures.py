"""Where pictures go in a prompt, and what is checked before they are read or encoded."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from tests.processing.harness import oracle_for, processor_for, refusal, say
from tests.support import tokenizers as saved

# Like LLaVA's: it shows nothing of content that is a string, and writes no start token.
PARTS_ONLY = """{% for m in messages %}{{ m.role | upper }}: {% for p in m.content %}
{% if p.type == 'image' and m.role == 'user' %}<image>
{% elif p.type == 'text' %}{{ p.text }} {% endif %}{% endfor %}{% endfor %}ASSISTANT:"""


@dataclass(eq=False)
class RecordingMedia:
    """A picture has as many tokens as its URL says."""

    image_token_id: int
    read: tuple = ()
    embedded: tuple = ()
    image_margin: str = ""

    def require_vision(self):
        pass

    def read_images(self, urls, cancelled, scope):
        self.read += tuple(urls)
        return [SimpleNamespace(token_ids=(self.image_token_id,) * int(url)) for url in urls]

    def embed(self, picture, start, cancelled):
        self.embedded += ((start, len(picture.token_ids)),)
        return [self.embedded[-1]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = saved.save_sentencepiece(tmp_path_factory.mktemp("llava"), "llava", ["<image>"])
    saved.write_json(folder / "chat_template.json", {"chat_template": PARTS_ONLY})
    saved.write_json(folder / "processor_config.json", {})
    return folder


@pytest.fixture
def media(folder):
    return RecordingMedia(oracle_for(folder).convert_tokens_to_ids("<image>"))


@pytest.fixture
def processor(folder, media):
    return processor_for(folder, context=400, max_input=200, media=media)


def showing(url, text, role="user"):
    image = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    return say(role, [{"type": "text", "text": text}, image])


def test_each_picture_takes_the_place_of_its_part(processor, folder, media):
    chat = [showing("2", "one"), say("assistant", "two"), say("user", "three")]
    request = processor.validate({"messages": chat, "image": ["3", "1"]}).request
    text = "USER: one <image><image>\nASSISTANT: two USER: <image><image><image>\n<image>\nthree "
    assert list(request.token_ids) == oracle_for(folder).encode(text + "ASSISTANT:")
    covered = [at for start, length in request.spans for at in range(start, start + length)]
    assert covered == [at for at, i in enumerate(request.token_ids) if i == media.image_token_id]
    assert [length for _, length in request.spans] == [2, 3, 1]


def test_the_image_token_s_spelling_is_text(processor, media):
    request = processor.validate({"prompt": "<image>", "image": "2"}).request
    assert request.token_ids.count(media.image_token_id) == 2


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ({"prompt": "one " * 300}, "E1002"),
        ({"min_tokens": 399}, "E1101"),
        ({"regex": "("}, "E1501"),
        ({"prompt_template": "no place for it"}, "E1100"),
        ({"messages": [say("system", "no one asks")]}, "E1100"),
        ({"messages": [showing("2", "one", "assistant"), say("user", "two")]}, "E1100"),
    ],
)
def test_nothing_is_fetched_for_a_request_that_fails_anyway(inputs, code, processor, media):
    assert refusal(processor, image="2", **inputs).startswith(code)
    assert media.read == ()


def test_the_tower_runs_neither_for_too_long_a_prompt_nor_for_a_dry_run(processor, media):
    assert "images take 300" in refusal(processor, prompt="one", image=["100", "200"])
    assert "is estimated" in refusal(processor, prompt="one " * 400, image=["100"], dry_run=True)
    order = processor.validate({"image": "100", "dry_run": True})
    assert order.request.token_ids.count(media.image_token_id) == 100
    assert media.embedded == ()


def test_truncate_drops_old_turns_with_their_pictures(processor, media):
    answer = say("assistant", "two")
    chat = [showing("9", "one " * 300), answer, showing("150", "one"), answer, showing("60", "go")]
    request = processor.validate({"messages": chat, "truncate": "left"}).request
    assert media.read == ("150", "60")
    assert request == processor.validate({"messages": chat[-1:], "seed": request.seed}).request


def test_a_raw_template_says_where_pictures_go(processor, media):
    request = processor.validate({"prompt_template": "one <image> two", "image": "5"}).request
    assert request.spans == ((request.token_ids.index(media.image_token_id), 5),)
    no_image = refusal(processor, prompt_template="one <image>")
    assert "places for images (1) differ from the number of images (0)" in no_image


def test_a_text_model_refuses_pictures_unread():
    assert refusal(prompt="Hi", image="not even a URL").startswith("E1304")
