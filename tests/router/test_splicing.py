"""Real vLLM's recorded streams are cut at each event, and spliced without any I/O."""

import json
import random
import re
from pathlib import Path

import pytest

from epd_proxy.api.events import Opening, is_failed_reply, read_opening
from epd_proxy.api.routes import CHAT, ROUTES
from epd_proxy.resume.continuation import SPLICES
from epd_proxy.resume.gate import Gate
from epd_proxy.resume.journal import Journal
from epd_proxy.resume.reasons import MismatchError
from epd_proxy.resume.transcript import Joint, Transcript
from tests.router.cutting import digest
from tests.support.rig import Answer
from tests.support.scripted import ERROR_EVENT

STREAMS = Path(__file__).parents[1] / "fixtures/vllm/streams"
RECORDED = [json.loads(line) for line in (STREAMS / "requests.jsonl").read_text().splitlines()]
PATHS = {each["name"]: each["path"] for each in RECORDED}
ID = re.compile(rb'(?<=[-_"])[0-9a-f]{16,32}(?=")')


def recorded(name):
    return re.findall(rb".*?\n\n", (STREAMS / f"{name}.sse").read_bytes(), re.DOTALL)


def with_other_ids(events):
    return [ID.sub(lambda match: match[0][::-1], event) for event in events]


def spliced(path, sent, new_events, joint):
    transcript = Transcript()
    reader = SPLICES[path](transcript, Joint())
    for at in range(0, len(sent), 3):
        reader.read(b"".join(sent[at : at + 3]))
    splice = SPLICES[path](transcript, joint)
    return b"".join(sent + [splice.feed(event) for event in new_events])


def reading(body):
    return digest(Answer(200, {}, body))


@pytest.mark.parametrize("name", PATHS)
def test_a_replay_fits_after_any_event(name):
    events = recorded(name)
    whole, again = reading(b"".join(events)), with_other_ids(events)
    assert again != events
    for cut in range(1, len(events)):
        assert reading(spliced(PATHS[name], events[:cut], again, Joint())) == whole, cut


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
@pytest.mark.parametrize(
    ("where", "last_sent", "joint"),
    [
        ("in-reasoning", b'" should"', Joint(0, len("\nI should"), 4, 3)),
        ("after-reasoning", b'"It"', Joint(1, len("\n\nIt"), 11, 6)),
    ],
)
def test_a_real_continuation_reads_as_the_unbroken_stream(route, where, last_sent, joint):
    events, rest = recorded(f"{route}-reasoning"), recorded(f"{route}-continued-{where}")
    cut = next(at for at, event in enumerate(events) if last_sent in event) + 1
    for overlap in (0, 2):
        body = spliced(PATHS[f"{route}-reasoning"], events[: cut + overlap], rest, joint)
        assert reading(body) == reading(b"".join(events))


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
@pytest.mark.parametrize(
    ("sent", "new"), [(b'"Os"', b'"Be"'), (b'"weather"', b'"climate"'), (b'"Wait"', b'"Stay"')]
)
def test_nothing_goes_out_of_an_answer_that_differs(route, sent, new):
    events, path = recorded(f"{route}-tools"), PATHS[f"{route}-tools"]
    transcript = Transcript()
    cut = next(at for at, event in enumerate(events) if b'"Rome"' in event)
    SPLICES[path](transcript, Joint()).read(b"".join(events[:cut]))
    splice, went_out = SPLICES[path](transcript, Joint()), []
    with pytest.raises(MismatchError):
        went_out.extend(splice.feed(event.replace(sent, new)) for event in events)
    assert not any(went_out)


def test_a_stop_string_cannot_pass_across_the_joint():
    events, rest = recorded("chat-reasoning"), recorded("chat-continued-after-reasoning")
    sent = events[: next(at for at, event in enumerate(events) if b'"It"' in event) + 1]
    joint = Joint(1, len("\n\nIt"), 11, 6)
    with pytest.raises(MismatchError, match="stop string"):
        spliced(CHAT.path, sent, rest, joint._replace(stop_endings=(" is dr",)))
    body = spliced(CHAT.path, sent, rest, joint._replace(stop_endings=(" is wet",)))
    assert reading(body) == reading(b"".join(events))


@pytest.mark.parametrize(
    ("ending", "is_failed"), [({}, True), ({"stop_reason": "end_turn"}, False)]
)
def test_a_message_with_no_stop_reason_was_aborted(ending, is_failed):
    content = [{"type": "text", "text": 'Its "stop_reason":"x"'}]
    reply = {"id": "chatcmpl-1", "type": "message", "content": content, **ending, "usage": {}}
    assert is_failed_reply(json.dumps(reply, separators=(",", ":")).encode()) is is_failed


@pytest.mark.parametrize(("tokens", "opening"), [(0, Opening.ERROR), (1, Opening.TOKEN)])
def test_a_response_that_is_completed_without_a_token_was_aborted(tokens, opening):
    response = {"object": "response", "status": "completed", "usage": {"output_tokens": tokens}}
    event = json.dumps({"type": "response.completed", "response": response}).encode()
    assert read_opening(b"data: %b\n\n" % event)[0] is opening
    assert is_failed_reply(json.dumps(response).encode()) is (tokens == 0)


@pytest.mark.parametrize(
    ("name", "finished", "aborted"),
    [
        ("chat-text", b'"finish_reason":"stop"', b'"finish_reason":"abort"'),
        ("completions-text", b'"finish_reason":"stop"', b'"finish_reason":"abort"'),
        ("messages-text", b'"stop_reason":"end_turn"', b'"stop_reason":null'),
        ("responses-text", b'"status":"completed","text"', b'"status":"cancelled","text"'),
    ],
)
def test_a_failing_engine_closes_nothing_for_the_client(name, finished, aborted):
    events, route = recorded(name), ROUTES[PATHS[name]]
    gate = Gate(route)
    assert b"".join(gate.admit(event)[0] for event in events) == b"".join(events)
    for failing in ([e.replace(finished, aborted) for e in events], [*events[:-1], ERROR_EVENT]):
        gate, passed, failure = Gate(route), b"", None
        while not failure:
            event = failing.pop(0)
            # The fast path looks no further at a read that has no marker.
            is_seen = gate.held or any(marker in event for marker in gate.markers)
            more, failure = gate.admit(event) if is_seen else (event, None)
            passed += more
        assert b" walks" in passed
        assert not re.search(rb'\.done"|block_stop|message_delta|"finish_reason":"', passed)


def test_a_journal_gives_back_what_it_was_given_from_a_tenth_of_the_memory():
    source, journal = random.Random(0), Journal()
    template = recorded("chat-reasoning")[4]
    events = [template.replace(b"look", b"%x" % source.getrandbits(20)) for _ in range(5000)]
    for event in events:
        # A chunk may end inside an event.
        at = source.randrange(1, len(event))
        journal.add_chunks(
            b"".join(b"%x\r\n%b\r\n" % (len(p), p) for p in (event[:at], event[at:]))
        )
        journal.shrink()
    assert b"".join(journal.batches()) == b"".join(events)
    assert journal.held_bytes < journal.sent_bytes / 10


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_a_call_that_has_only_its_name_cannot_be_passed_over(route):
    events, path = recorded(f"{route}-tool-only"), PATHS[f"{route}-tool-only"]
    opened = re.compile(rb'"tool_calls":\[\{|"type":"(?:tool_use|function_call)"')
    sent = events[: next(at for at, event in enumerate(events) if opened.search(event)) + 1]
    with pytest.raises(MismatchError):
        spliced(path, sent, recorded(f"{route}-text"), Joint())


def test_an_empty_answer_does_not_end_a_call_that_has_only_its_name():
    events = recorded("chat-tool-only")
    sent = events[: next(at for at, event in enumerate(events) if b'"weather"' in event) + 1]
    with pytest.raises(MismatchError):
        spliced(CHAT.path, sent, [events[0], *events[-3:]], Joint())


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_reasoning_does_not_go_on_as_text(route):
    """A parser that has to see `<think>` in the output calls the rest of the reasoning text."""
    events = recorded(f"{route}-reasoning")
    sent = events[: next(at for at, event in enumerate(events) if b'" should"' in event) + 1]
    joint = Joint(0, len("\nI should"), 4, 3)
    with pytest.raises(MismatchError):
        spliced(PATHS[f"{route}-reasoning"], sent, recorded(f"{route}-text"), joint)
