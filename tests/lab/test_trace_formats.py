import gzip
import itertools
import json

import pytest

from epd_lab.errors import InputError
from epd_lab.traces.load import load_trace
from epd_lab.traces.prompts import prompt_token_ids
from tests.lab.lab_helpers import agent_record, lab, mooncake_row, write_jsonl

MOONCAKE = [mooncake_row(1000, 1100, [0, 1, 2], 7), mooncake_row(3500, 600, [0, 3], 9)]
LINES = "".join(json.dumps(record) + "\n" for record in MOONCAKE)
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 18:17:03.0000000,1100,7\n"
    "2023-11-16 18:17:05.5000000,600,9\n"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace"


def shapes(trace):
    return [(at_s, r.prompt_tokens, r.output_tokens) for at_s, _, r in trace.arrivals()]


def turn_ids(trace):
    return [[turn.id for turn in conversation.turns] for conversation in trace.conversations]


def bailian(chat, parent, timestamp, tokens=40, **more):
    ids = list(range(-(-tokens // 16)))
    return mooncake_row(timestamp, tokens, ids, chat_id=chat, parent_chat_id=parent, **more)


def logged(name, arrival_s, **more):
    return {
        "version": 1,
        "type": "request",
        "id": name,
        "arrival_s": arrival_s,
        "duration_s": 2.0,
        "prompt_tokens": 130,
        "output_tokens": 5,
        "block_tokens": 64,
        "block_hashes": [2**64 - 1, 7],
        **more,
    }


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-be"),
        LINES.encode("utf-32"),
        gzip.compress(LINES.encode("utf-16"), mtime=0),
        LINES.replace("\n", "\r\n\r\n").encode(),
        LINES.replace("1100", '"1100"').replace("600", "600.0").encode(),
        gzip.compress(LINES.encode(), mtime=0),
        json.dumps(MOONCAKE, indent=2).encode(),
        json.dumps(MOONCAKE).encode(),
        f"```json\n// two requests\n{LINES}```".encode(),
        AZURE.replace("1100", "1.1E+03").encode(),
        "\n".join(reversed(LINES.splitlines())).encode(),
        AZURE.encode(),
        AZURE.replace(",", ";").replace("1100", "1.100").encode("utf-8-sig"),
        AZURE.replace("1100", '"1,100"').replace("\n", "\r").encode(),
        ("Exported trace\n\n" + AZURE.lower() + ",,\n").encode(),
        AZURE.replace(" 18:17:05.5000000", "T19:17:05.5+01:00").encode(),
    ],
    ids=itertools.count(),
)
def test_files_as_people_save_them_give_the_same_requests(path, content):
    path.write_bytes(content)
    assert shapes(load_trace(path)) == [(0.0, 1100, 7), (2.5, 600, 9)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("hello", "line 1: .*neither JSON nor a CSV header"),
        ("[]", "holds no requests"),
        ('{"a": 1}', "line 1: this is not a trace record"),
        (LINES + "\n" + LINES[:30], "line 4: not valid JSON"),
        (LINES[:30] + "\n" + LINES, "line 1: not valid JSON"),
        (json.dumps(MOONCAKE)[:-1], "ends before its array is closed"),
        (LINES + "7\n", "line 3: Expected `object`"),
        (LINES.replace("600", "-600"), r"line 2: .*input_length"),
        (LINES.replace("600", "600.5"), r"line 2: .*input_length"),
        (LINES.replace("600", "10000000000"), r"line 2: .*input_length"),
        (LINES.replace("3500", "NaN"), r"line 2: .*timestamp"),
        (LINES.replace('"timestamp": 3500, ', ""), r"line 2: .*timestamp"),
        (LINES * 2 + json.dumps(mooncake_row(0, 9, [1, 2])), "line 5: 2 hash ids are too many"),
        (json.dumps(mooncake_row(0, 9, [1], version=2)), "line 1: version 2"),
        (AZURE.replace("600", "many"), "line 3: ContextTokens 'many'"),
        (AZURE.replace("600", "6.000"), "line 3: .* could be 6 or 6000"),
        (AZURE.replace("1100", "1,100"), "line 2: the row has 4 cells"),
        (AZURE.replace("2023-11-16 18:17:05.5000000", "17:05.5"), "line 3: TIMESTAMP"),
        (AZURE.replace("GeneratedTokens", "Other"), "line 1: no column is named GeneratedTokens"),
        ('{"requests": [{"t": 0, "in": 5}]}', "line 1, request 1: .* `out`"),
        ('{"requests": [{"t": 0, "in": 5, "out": 1, "hash_runs": [[0, 9999999]]}]}', "more blocks"),
    ],
    ids=itertools.count(),
)
def test_a_bad_row_is_named_by_its_line(path, content, message):
    path.write_text(content)
    with pytest.raises(InputError, match=message):
        load_trace(path)


def test_unreadable_files_say_why(path):
    with pytest.raises(InputError, match="No such file"):
        load_trace(path)
    path.write_bytes(gzip.compress(LINES.encode())[:-12])
    with pytest.raises(InputError, match="gzip data is cut short"):
        load_trace(path)
    path.write_bytes(b"PK\x03\x04...")
    with pytest.raises(InputError, match="zip archive"):
        load_trace(path)


@pytest.mark.parametrize("size", [16, 100, 512])
@pytest.mark.parametrize("partial_block_has_id", [True, False])
def test_block_size_is_inferred(path, size, partial_block_has_id):
    rows = [
        mooncake_row(0, tokens, list(range(tokens // size + partial_block_has_id)))
        for tokens in (1111, 5003, 30_001)
    ]
    trace = load_trace(write_jsonl(path, rows))
    assert (trace.block_size, trace.notes) == (size, ())


def test_a_block_size_that_does_not_fit_is_reported(path):
    write_jsonl(path, MOONCAKE)
    assert "too few hash ids" in load_trace(path, 16).notes[0]
    with pytest.raises(InputError, match="line 1: 3 hash ids are too many"):
        load_trace(path, 1024)
    with pytest.raises(InputError, match="block size is 64, not 16"):
        load_trace(write_jsonl(path, [agent_record("a", [0])]), 16)


def test_an_empty_answer_gets_one_token_and_a_note(path):
    trace = load_trace(write_jsonl(path, [mooncake_row(0, 10, [1], output=0)]))
    assert shapes(trace) == [(0.0, 10, 1)]
    assert "empty prompt or answer" in trace.notes[0]


def test_bailian_turns_follow_their_parents_wherever_they_stand_in_the_file(path):
    rows = [bailian(7, 5, 9.0), bailian(5, 0, 9.0), bailian(1, -1, 2.5), bailian(0, -1, 1.0)]
    trace = load_trace(write_jsonl(path, rows))
    assert turn_ids(trace) == [["0", "5", "7"], ["1"]]
    assert [at_s for at_s, *_ in shapes(trace)] == [0.0, 1.5, 8.0, 8.0]
    assert trace.block_size == 16


def test_bailian_sessions_join_roots_and_orphans_are_noted(path):
    rows = [bailian(0, -1, 0, session_id="s"), bailian(1, -1, 1, session_id="s"), bailian(3, 2, 2)]
    trace = load_trace(write_jsonl(path, rows))
    assert turn_ids(trace) == [["0", "1"], ["3"]]
    assert "not in the file" in trace.notes[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([bailian(0, 1, 0), bailian(1, 0, 1)], "its own ancestor"),
        ([bailian(0, -1, 0), bailian(0, -1, 1)], "line 2: chat_id 0 is also at"),
    ],
)
def test_bailian_refuses_impossible_ancestry(path, rows, message):
    with pytest.raises(InputError, match=message):
        load_trace(write_jsonl(path, rows))


@pytest.mark.parametrize(("scope", "shared"), [({}, False), ({"hash_id_scope": "global"}, True)])
def test_coding_agent_hashes_are_local_unless_stated(path, scope, shared):
    records = [agent_record(name, [0, 5], think_s=2, **scope) for name in "ab"]
    trace = load_trace(write_jsonl(path, records))
    first, second, other, _ = map(prompt_token_ids, trace.requests())
    assert second[:64] == first
    assert (other == first) == shared
    assert (trace.has_start_times, trace.has_think_times) == (False, True)


@pytest.mark.parametrize("sub_agent_times", [(0.0, 3.0), (10.0, 13.0)])
def test_upstream_folder_with_sub_agents_on_either_clock(tmp_path, sub_agent_times):
    def request(t, tokens, **more):
        return {"t": t, "type": "s", "in": tokens, "out": 2, "hash_ids": [tokens], **more}

    nested = [request(t, 70 + index) for index, t in enumerate(sub_agent_times)]
    requests = [
        request(0, 64),
        {"t": 10, "type": "subagent", "requests": nested},
        request(20, 65, think_time=18),
    ]
    (tmp_path / "one.json").write_text(json.dumps({"id": "1", "requests": requests}, indent=2))
    (tmp_path / "two.json").write_text(json.dumps({"id": "2", "requests": requests[:1]}))
    with_sub_agent, plain = load_trace(tmp_path, 64).conversations
    turns = [(turn.offset_s, turn.think_s, turn.prompt_tokens) for turn in with_sub_agent.turns]
    assert turns == [(0, 0, 64), (10, 10, 70), (13, 3, 71), (20, 7, 65)]
    assert len(plain.turns) == 1


def test_request_log_prefers_the_engines_token_counts_to_the_routers_estimates(path):
    rows = [logged("a", 0, engine_prompt_tokens=195), logged("b", 9)]
    trace = load_trace(write_jsonl(path, [row | {"prompt_tokens_estimated": True} for row in rows]))
    assert [(r.prompt_tokens, r.block_size) for r in trace.requests()] == [(195, 96)] * 2


def test_request_log_is_read_from_among_the_routers_other_output(path):
    lines = [
        "Defaulted container",
        json.dumps({"event": "listening", "port": 8000}),
        "[pod/router-1/router] " + json.dumps(logged("b", 105.0, conversation="c")),
        json.dumps(logged("a", 100.0, conversation="c")),
        json.dumps(logged("a", 101.0, conversation="c", output_tokens=None, outcome="rejected")),
        json.dumps(logged("bad", 102.0, prompt_tokens=0)),
        json.dumps(logged("vector", 103.0, route="/v1/embeddings")),
    ]
    path.write_text("\n".join(lines))
    trace = load_trace(path)
    assert turn_ids(trace) == [["a", "b"], ["a#1"]], "the overlapping request is not a later turn"
    assert trace.conversations[0].turns[1].think_s == 3.0
    assert shapes(trace) == [(0, 130, 5), (1, 130, 5), (5, 130, 5)]
    assert len(trace.notes) == 2


@pytest.mark.parametrize("following", ["", "cd"], ids=["at the end", "glued to the next record"])
def test_a_log_line_torn_at_any_byte_costs_only_its_own_record(path, following):
    def line(name):
        record = logged(name, ord(name), model='m{"é', timing={"queue_s": 0})
        return json.dumps(record, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"

    for cut in range(1, len(line("b"))):
        path.write_bytes(b"".join([line("a"), line("b")[:cut], *map(line, following)]))
        trace, is_whole = load_trace(path), cut == len(line("b")) - 1
        assert "".join(r.id for r in trace.requests()) == "a" + "b" * is_whole + following
        assert [f"torn (first: {path}, line 2)" in n for n in trace.notes] == [True] * (
            not is_whole
        )


def test_a_log_that_opens_in_the_middle_of_a_record_is_read(path):
    path.write_text(json.dumps(logged("a", 0))[40:] + "\n" + json.dumps(logged("b", 1)))
    trace = load_trace(path)
    assert (turn_ids(trace), "line 1" in trace.notes[0]) == ([["b"]], True)


@pytest.mark.parametrize(
    "command",
    [
        "trace",
        "simulate --layout combined=1",
        "goodput --layout combined=1 --ttft 1ms --duration 5s",
        "plan --gpus 1 --max-num-seqs 16 --ttft 1ms --duration 5s",
    ],
)
def test_each_command_warns_of_a_torn_log_line(capsys, path, command):
    first, second = (json.dumps(logged(name, at_s)) for at_s, name in enumerate("ab"))
    path.write_text(f"{first}\n{second[:50]}{second}\n")
    assert "lines of the log are torn" in lab(capsys, *command.split(), "--trace", path)[2]
