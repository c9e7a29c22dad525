"""`transformers`, which vLLM renders chats with, is the oracle for the router's renderer.

The generated chats are already in the form that vLLM passes on. How it brings a request into that
form is checked against its recorded output.
"""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from epd_proxy.prompt.loading import load_tokenizer
from epd_proxy.prompt.template import ChatTemplate
from tests.router.cache.support import DATA

TEXTS = ["Hi", "", " trailing \n", '<b>"é" & 文字</b>', "Hi Hi", "<|im_end|>"]
FUNCTION = {"name": "f", "description": None, "parameters": {"z": 1.0, "a": ["<é>"]}}
CHATS = 60
# vLLM 0.35.0 rendered these with data/every-field.jinja, in both forms of content.
FED = [json.loads(line) for line in (DATA / "fed-by-vllm.jsonl").read_bytes().splitlines()]


def message(rng):
    """Return a message as a client sends it, and as vLLM passes it on."""
    sent = {"role": rng.choice(["user", "assistant", "tool"]), "content": rng.choice(TEXTS)}
    passed = dict(sent)
    if sent["role"] == "assistant" and rng.random() < 0.5:
        call = {"id": "c", "function": {"arguments": {"q": "é"}, "name": "f"}, "type": "function"}
        passed["tool_calls"] = [call]
        sent["tool_calls"] = [{**call, "function": {"name": "f", "arguments": '{"q": "é"}'}}]
    if sent["role"] == "assistant" and rng.random() < 0.7:
        reasoning = rng.choice(TEXTS)
        sent |= {"reasoning": None, rng.choice(["reasoning", "reasoning_content"]): reasoning}
        passed |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if sent["role"] == "tool":
        sent["tool_call_id"] = passed["tool_call_id"] = rng.choice(["c", None])
    for key in rng.choice([(), ("name",), ("name", "task")]):
        sent[key] = passed[key] = "n"
    return sent, passed


def chat(rng):
    """Return a request, and the arguments that vLLM gives `apply_chat_template` for it."""
    sent, passed = zip(*(message(rng) for _ in range(rng.randint(1, 5))), strict=True)
    continues = rng.random() < 0.3
    options = {"add_generation_prompt": not continues, "continue_final_message": continues}
    if rng.random() < 0.5:
        options["tools"] = [{"type": "function", "function": FUNCTION}]
    if rng.random() < 0.3:
        options["documents"] = [{"title": "T", "text": "é"}]
    variables = rng.choice([{}, {"enable_thinking": False, "mood": "calm"}, {"trims": True}])
    request = {"messages": list(sent), "chat_template_kwargs": variables, **options}
    return request, {"conversation": passed, **options, **variables}


@pytest.fixture(scope="module")
def folders(smol_folder, tmp_path_factory):
    """Return a model's own template, one that prints everything, and a pair with one for tools."""
    every_field, for_tools = (tmp_path_factory.mktemp("tokenizer") for _ in range(2))
    for folder in (every_field, for_tools):
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(f"{smol_folder}/{name}", folder)
        shutil.copy(DATA / "every-field.jinja", folder / "chat_template.jinja")
    (for_tools / "additional_chat_templates").mkdir()
    shutil.copy(DATA / "tools.jinja", for_tools / "additional_chat_templates" / "tool_use.jinja")
    return [smol_folder, str(every_field), str(for_tools)]


@pytest.mark.slow
def test_chats_are_rendered_as_transformers_renders_them(folders):
    rng = random.Random(0)
    cases = [(folder, *chat(rng)) for folder in folders for _ in range(CHATS)]
    uv = [Path(sys.executable).with_name("uv"), "run", "--quiet", "--isolated", "--no-project"]
    uv += [
        "--python",
        sys.executable,
        "--with-requirements",
        DATA / "transformers-requirements.txt",
    ]
    output = subprocess.check_output(
        [*uv, Path(__file__).with_name("render_by_transformers.py")],
        input=json.dumps([(folder, call) for folder, _, call in cases]).encode(),
    )
    models = {folder: load_tokenizer(folder) for folder in folders}
    for (folder, request, _), expected in zip(cases, json.loads(output), strict=True):
        assert models[folder].text_of("/v1/chat/completions", request)[0] == expected, request


@pytest.mark.parametrize("case", FED, ids=lambda case: case["case"])
def test_a_template_gets_every_field_that_vllm_gives_it(case):
    tokens = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    template = ChatTemplate((DATA / "every-field.jinja").read_text(), tokens)
    assert template.render(case["body"], case["content_as_parts"]) == case["text"]
