import json
import math
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers, processors

from epd_proxy.prompt.allowance import TooCostlyError
from epd_proxy.prompt.blocks import root_hash
from epd_proxy.prompt.encoder import Encoder
from epd_proxy.prompt.loading import load_tokenizer
from epd_proxy.prompt.template import ChatTemplate
from tests.router.cache.support import DATA, SMOL, capture, prompt_of

pytestmark = pytest.mark.slow

ROOT = root_hash(None, None)
CHAT = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>"
# What vLLM 0.35.0 renders with data/tools.jinja.
RENDERED = [
    json.loads(line) for line in (DATA / "rendered-by-vllm.jsonl").read_bytes().splitlines()
]
FRAGMENTS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|im_",
    " ",
    "\n\n",
    "it's",
    "文字é",
    "12",
    "a word " * 700,
]


class Counting:
    """A tokenizer that counts the text it is given."""

    def __init__(self, tokenizer):
        self._tokenizer, self.added_tokens, self.characters = tokenizer, tokenizer.added_tokens, 0

    def encode(self, text, **options):
        self.characters += len(text)
        return self._tokenizer.encode(text, **options)


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(SMOL, "main")


@pytest.fixture(scope="module")
def with_tools(tools_folder):
    return load_tokenizer(tools_folder)


@pytest.fixture(scope="module")
def plain(smol_folder):
    return Tokenizer.from_file(f"{smol_folder}/tokenizer.json").compile()


@pytest.fixture(scope="module", params=["as published", "adds tokens", "adds a prefix"])
def variant(request, smol_folder):
    spec = Tokenizer.from_file(f"{smol_folder}/tokenizer.json")
    if request.param == "adds tokens":
        spec.post_processor = processors.TemplateProcessing(
            [{"ids": [1]}, {"seq": "A"}, {"ids": [2]}]
        )
    elif request.param == "adds a prefix":
        spec.normalizer = normalizers.Prepend("_")
    tokenizer = spec.compile()
    return tokenizer, Encoder(tokenizer, CHAT, cache_bytes=20_000)


@pytest.mark.parametrize("name", ["tokenize-chat.json", "tokenize-prompt.json"])
def test_tokens_equal_those_recorded_from_vllm(smol, name):
    recorded = capture(name)
    tokens = smol.encoder.token_ids(*smol.text_of("/tokenize", recorded["request"]))
    assert tokens == recorded["response"]["tokens"]


@pytest.mark.parametrize("case", RENDERED, ids=lambda case: case["case"])
def test_requests_are_rendered_as_vllm_renders_them(with_tools, case):
    assert with_tools.text_of(case["path"], case["body"]) == (case["text"], False)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.booleans())
def test_hashing_in_cached_pieces_equals_hashing_the_whole(variant, fragments, special):
    tokenizer, encoder = variant
    for end in (len(fragments) // 2, len(fragments)):
        text = "".join(fragments[:end])
        whole = prompt_of(tokenizer.encode(text, add_special_tokens=special).ids)
        assert encoder.hash_text(text, ROOT, special, math.inf) == whole


@pytest.mark.parametrize(
    "history", ["<|im_start|>user\n1+1<|im_end|>\n" * 3000, "a word " * 20_000]
)
def test_a_longer_prompt_is_tokenized_only_near_its_end(plain, history):
    counting = Counting(plain)
    encoder = Encoder(counting, CHAT)
    with pytest.raises(TooCostlyError):
        encoder.hash_text(history, ROOT, False, max_new_bytes=10_000)
    encoder.hash_text(history, ROOT, False, math.inf)
    counting.characters = 0
    assert encoder.hash_text(history + "and more", ROOT, False, max_new_bytes=10_000)
    assert 0 < counting.characters < 5000


def test_the_cache_forgets_old_prompts_and_keeps_those_in_use(plain):
    encoder = Encoder(plain, CHAT, cache_bytes=10_000)
    for text in ("old", "in use"):
        encoder.hash_text(text, ROOT, False, math.inf)
    for number in range(200):
        encoder.hash_text(f"prompt {number}", ROOT, False, math.inf)
        assert encoder.hash_text("in use", ROOT, False, max_new_bytes=0)
    with pytest.raises(TooCostlyError):
        encoder.hash_text("old", ROOT, False, max_new_bytes=0)


def test_files_saved_with_a_byte_order_mark_load(smol_folder, smol, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = Path(smol_folder, name).read_text(encoding="utf-8")
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    loaded = load_tokenizer(str(tmp_path / "tokenizer.json"))
    assert loaded.text_of("/tokenize", body) == smol.text_of("/tokenize", body)


def test_a_tokenizer_without_a_template_still_does_completions(smol_folder, tmp_path):
    loaded = load_tokenizer(shutil.copy(f"{smol_folder}/tokenizer.json", tmp_path))
    assert loaded.template is None
    assert loaded.encoder.token_ids("Hello world", True) == [19556, 905]


def test_a_template_that_loops_over_content_is_given_parts():
    source = (
        "{% for m in messages %}{% generation %}{% for part in m['content'] | list %}"
        "[{{ part.text }}]{% endfor %}{% endgeneration %}{% endfor %}"
    )
    template = ChatTemplate(source, {})
    request = {"messages": [{"role": "user", "content": "Hi"}]}
    assert template.render(request, template.loops_over_content) == "[Hi]"


def test_a_template_cannot_reach_into_python():
    template = ChatTemplate("{{ messages[0].__class__.__name__ }}", {})
    with pytest.raises(Exception, match="unsafe"):
        template.render({"messages": [{"role": "user", "content": "Hi"}]}, False)
