"""`epd-lab verify`, and the routes beside generation, on a real pair of engines."""

import anthropic
import openai
import pytest

from epd_lab import cli
from tests.contract.stack import SERVED_NAME, router_for, running_stack, tools_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tools_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module", params=["nixl", "mooncake"])
def stack(request, tokenizer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
        with running_stack(request.param, tokenizer) as running:
            yield running


def test_verify_passes(stack, capsys):
    code = cli.main(["verify", f"--router={stack.router.admin.base_url}"])
    report = capsys.readouterr().out
    with capsys.disabled():
        print(report)
    assert code == 0
    for check in ("engine", "tokenizer", "hand-off", "same-text", "cache-device", "resume"):
        assert f"[PASS] {check} " in report
    assert "to move" in report
    assert "do not count" not in report


def test_a_response_is_stored_and_a_new_router_finds_it(stack, tokenizer):
    asked = {"model": SERVED_NAME, "max_output_tokens": 4, "temperature": 0}
    engines = {"prefill": stack.prefill, "decode": stack.decode}
    with (
        router_for(engines, tokenizer, "--connector=none") as other,
        openai.OpenAI(base_url=f"{stack.router.http.base_url}/v1", api_key="-") as one,
        openai.OpenAI(base_url=f"{other.http.base_url}/v1", api_key="-") as two,
    ):
        first = one.responses.create(input="My name is Ada. " * 10, **asked)
        assert two.responses.retrieve(first.id).output_text == first.output_text
        second = two.responses.create(input="Who am I?", previous_response_id=first.id, **asked)
        assert second.usage.input_tokens > first.usage.total_tokens

        *_, last = one.responses.create(input="Hi", background=True, stream=True, **asked)
        events = two.responses.retrieve(last.response.id, stream=True, starting_after=2)
        assert [event.sequence_number for event in events] == list(
            range(3, last.sequence_number + 1)
        )

        long = asked | {"max_output_tokens": 800, "extra_body": {"ignore_eos": True}}
        running = one.responses.create(input="Count.", background=True, **long)
        assert two.responses.cancel(running.id).status == "cancelled"
        with pytest.raises(openai.NotFoundError):
            two.responses.retrieve("resp_none")
        assert two.models.retrieve(SERVED_NAME).id == SERVED_NAME


def test_tokens_are_counted_and_detokenized(stack):
    http = stack.router.http
    messages = [{"role": "user", "content": "Hello there"}]
    tokens = http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    with anthropic.Anthropic(base_url=str(http.base_url), api_key="-") as client:
        counted = client.messages.count_tokens(model=SERVED_NAME, messages=messages)
    assert counted.input_tokens == len(tokens)
    assert "Hello there" in http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
