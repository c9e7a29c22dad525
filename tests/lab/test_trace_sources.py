"""Traces from AIPerf, GuideLLM, BurstGPT and Vidur, and files whose columns the user names."""

import itertools

import pytest

from epd_lab.errors import InputError
from epd_lab.traces.formats import Columns, ReadOptions
from epd_lab.traces.load import load_trace
from epd_lab.traces.prompts import prompt_token_ids
from tests.lab.lab_helpers import agent_record, lab, lab_json, mooncake_row, write_jsonl

VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens"
BURST = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Log Type"
NAMED = Columns(time="at", prompt="in", output="out")


@pytest.fixture
def read(tmp_path):
    def read(*rows, **options):
        path = tmp_path / "trace"
        if isinstance(rows[0], dict):
            write_jsonl(path, rows)
        else:
            path.write_text("\n".join(rows))
        return load_trace(path, options=ReadOptions(**options))

    return read


def shapes(trace):
    return [(at_s, r.prompt_tokens, r.output_tokens) for at_s, _, r in trace.arrivals()]


def turn(session, tokens, output=30, **more):
    return {"session_id": session, "input_length": tokens, "output_length": output, **more}


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([VIDUR, "1.0,300,20", "2.5,900,70"], {}),
        ([VIDUR, "#0,1,1", "1.0,300,20", "2.5,900,70"], {}),
        ([f"id,{VIDUR}", "#1,1.0,300,20", "#remark", "#2,2.5,900,70"], {}),
        ([VIDUR, "1e-05,300,20", "1.50001,900,70"], {}),
        ([VIDUR, "1.001,300,20", "2.501,900,70"], {}),
        ([VIDUR, '"1,001.0",300,20', '"1,002.5",900,70'], {}),
        ([VIDUR.replace(",", ";"), "1.001;300;20", "1.002,5;900;70"], {}),
        ([VIDUR.replace(",", "\t"), "0,001\t300\t20", "1,501\t900\t70"], {}),
        ([VIDUR, "0,300,20", "1500,900,70"], {"time_unit": "ms"}),
        ([BURST, "3,,1,m,300,20,API log", "4.5,,1,m,900,70,API log"], {}),
        (["timestamp,input_length,output_length", "3,300,20", "4.5,900,70"], {"time_unit": "s"}),
        (
            [
                "Out,text,In,At",
                '20,"a,\n```\n# b",300,1800000000000000000',
                "70,,900,1800000001500000000",
            ],
            {"columns": NAMED, "time_unit": "ns"},
        ),
        (
            ["at,in,out", "2026-01-01 10:00:00,300,20", "2026-01-01T10:00:01.5Z,900,70"],
            {"columns": NAMED},
        ),
        (
            [{"at": 0, "in": 300, "out": 20}, {"at": 1_500_000, "in": 900, "out": 70}],
            {"columns": NAMED, "time_unit": "us"},
        ),
        ([mooncake_row(9.0, 300, [], 20), mooncake_row(10.5, 900, [], 70)], {"time_unit": "s"}),
    ],
    ids=itertools.count(),
)
def test_each_source_gives_the_same_requests(read, rows, options):
    trace = read(*rows, **options)
    assert shapes(trace) == [(0, 300, 20), (pytest.approx(1.5), 900, 70)]
    assert trace.notes == ()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (["timestamp,input_length,output_length", "3,1,1"], {}, "line 2: .*seconds.*--time-unit"),
        (["at,in,out", "3,1,1"], {"columns": NAMED}, "line 2: .*--time-unit"),
        ([{"at": 3, "in": 1, "out": 1}], {"columns": NAMED}, "--time-unit"),
        ([{"at": 3, "in": 1}], {"columns": NAMED}, "line 1: the record has no `out`"),
        (["at,in,out", "3,1,1"], {}, "--columns"),
        (
            ["at,in,other", "3,1,1"],
            {"columns": NAMED},
            "no column is named out, among at, in, other",
        ),
        (["at,in,out", "2026-01-01 10:00:00,1,1"], {"columns": NAMED, "time_unit": "s"}, "dates"),
        ([VIDUR.replace(",", ";"), "3;1;1", "1.500;1;1"], {}, "line 3: .*fraction or thousands"),
        ([VIDUR, "3,1,1", '"1,500",1,1'], {}, "line 3: .*fraction or thousands"),
        ([VIDUR, "0.5,1,1", '"1,5",1,1'], {}, "line 3: .*like the others"),
        ([VIDUR, "1.94E+07,1,1"], {}, "line 2: .*rounded"),
        ([VIDUR, "0,1,1", ",1,1"], {}, "line 3: arrived_at ''"),
        ([VIDUR, "0,1,1", "#DIV/0!,1,1"], {}, "line 3: arrived_at '#DIV/0!'"),
        ([VIDUR, "-1,1,1"], {}, "line 2: arrived_at '-1'"),
        ([VIDUR, "nan,1,1"], {}, "line 2: arrived_at 'nan'"),
        ([f"{VIDUR},text", '0,1,1,"open', "1,1,1,x"], {}, "line 2: .*never closed"),
        ([f"{VIDUR},block_hash_ids", "0,1,1,0-9"], {}, "line 2: .*not a list"),
        ([VIDUR, "0,1,1"], {"turn_lengths": "new"}, "needs conversations"),
        ([agent_record("a", [0])], {"time_unit": "s"}, "leave out --time-unit"),
        ([mooncake_row(1.8e18, 1, [])], {}, "too large; check --time-unit"),
        ([{"text_input": "Hello", "output_length": 4}], {}, "line 1: .*`text_input`"),
        ([turn("a", 5, timestamp=0), turn("b", 5, delay=1)], {}, "line 2: .*no `timestamp`"),
        ([turn("a", 6_000_000), turn("a", 6_000_000)], {}, "line 2: with its history"),
    ],
    ids=itertools.count(),
)
def test_what_cannot_be_read_with_certainty_is_refused(read, rows, options, message):
    with pytest.raises(InputError, match=message):
        read(*rows, **options)


@pytest.mark.parametrize(
    ("times", "hash_ids", "is_ambiguous"),
    [
        ((100.0, 160.25), [1], True),
        ((0, 60), [], True),
        ((0, 3000.5), [], True),
        ((0, 5), [1], True),
        ((1_800_000_000, 1_800_000_060), [1], True),
        ((0, 3000), [1], False),
        ((7, 7), [], False),
    ],
)
def test_times_that_could_be_seconds_stay_milliseconds_and_warn(
    read, times, hash_ids, is_ambiguous
):
    rows = [mooncake_row(time, 300, hash_ids) for time in times]
    trace = read(*rows)
    assert trace.duration_s == pytest.approx((times[1] - times[0]) / 1000)
    assert ["--time-unit s" in note for note in trace.notes] == [True] * is_ambiguous
    assert read(*rows, time_unit="ms").notes == ()


@pytest.mark.parametrize(
    "times", [(100.0, 160.25), (1_800_000_000, 1_800_000_060), [n * 2.5 for n in range(1000)]]
)
def test_guidellm_s_fields_with_times_that_suit_only_seconds_are_read_as_seconds(read, times):
    rows = [{"timestamp": time, "input_length": 300, "output_length": 20} for time in times]
    trace, span = read(*rows), times[-1] - times[0]
    assert (trace.format, trace.duration_s) == ("guidellm", pytest.approx(span))
    assert ["is read as seconds" in note for note in trace.notes] == [True]
    assert read(*rows, time_unit="ms").duration_s == pytest.approx(span / 1000)


def test_an_aiperf_turn_is_sent_after_its_sessions_history(read):
    trace = read(
        turn("a", 1100, timestamp=0, hash_ids=[1, 2, 3]),
        turn("b", 1024, timestamp=100, hash_ids=[1, 2]),
        turn("a", 512, 20, delay=1500.0, hash_ids=[5]),
        turn("b", 512, delay=0, hash_ids=[5]),
        turn("a", 100),
    )
    a, b = (conversation.turns for conversation in trace.conversations)
    assert [(t.prompt_tokens, t.think_s) for t in a] == [(1100, 0), (1642, 1.5), (1762, 0)]
    assert (trace.format, trace.has_think_times, trace.notes) == ("aiperf", True, ())
    a1, a2, a3, b1, b2 = map(prompt_token_ids, (*a, *b))
    assert a1[:1024] == a2[:1024] == b1 == b2[:1024]
    assert a3[:1536] == a2[:1536] != b2[:1536]


def test_aiperf_sessions_need_neither_timestamps_nor_hashes(read):
    trace = read(turn("a", 300), turn("a", 150, delay=2), turn("b", 300))
    first, second, other = map(prompt_token_ids, trace.requests())
    assert (trace.has_start_times, len(second)) == (False, 480)
    assert "no row has a `timestamp`" in trace.notes[0]
    assert first[:256] == second[:256] != other[:256]


@pytest.mark.parametrize(
    ("later", "default", "option", "chosen"),
    [
        (turn("a", 512, timestamp=9000, hash_ids=[7]), 512, "new", 1566),
        (turn("a", 1536, delay=5, hash_ids=[1, 2, 3]), 2590, "whole", 1536),
    ],
)
def test_turns_that_look_like_the_other_kind_warn(read, later, default, option, chosen):
    rows = turn("a", 1024, timestamp=0, hash_ids=[1, 2]), later
    trace, settled = read(*rows), read(*rows, turn_lengths=option)
    assert (shapes(trace)[1][1], f"--turn-lengths {option}" in trace.notes[0]) == (default, True)
    assert (shapes(settled)[1][1], settled.notes) == (chosen, ())


def test_burstgpt_has_sessions_failures_and_several_models(read):
    rows = "0,s,1,a,10,5,x", "1,,1,a,20,5,x", "2,,1,a,0,0,x", "9,s,1,b,30,5,x"
    trace = read(BURST, *rows)
    assert [[t.prompt_tokens for t in c.turns] for c in trace.conversations] == [[10, 30], [20]]
    models, failures = trace.notes
    assert ("one model" in models, failures.startswith("1 requests")) == (True, True)


def test_vidurs_block_ids_count_only_as_far_as_the_prompt(read):
    rows = '0,40,30,"[1, 2, 3, 4]",16', '1,50,20,"[1, 2, 9, 10]",16'
    trace = read(f"{VIDUR},block_hash_ids,block_size", *rows)
    assert [request.blocks.tolist() for request in trace.requests()] == [[1, 2], [1, 2, 9]]
    assert (trace.block_size, trace.notes) == (16, ())


@pytest.mark.parametrize(
    ("column", "harmless", "telling"),
    [
        ("NumImages", 0, 2),
        ("audio_seconds", "", 3.5),
        ("n", 1, 4),
        ("reasoning_tokens", 0, 900),
        ("cached_tokens", 0, 64),
        ("conversation_id", "", "c"),
        ("model", "a", "b"),
    ],
)
def test_an_ignored_column_warns_if_it_changes_the_load(read, column, harmless, telling):
    for value, count in ((harmless, 0), (telling, 1)):
        cells = [f"2023-11-16 18:17:03,{cell},9,9" for cell in (harmless, value)]
        table = read(f"TIMESTAMP,{column},ContextTokens,GeneratedTokens", *cells)
        lines = read(*(mooncake_row(0, 9, [1], **{column: cell}) for cell in (harmless, value)))
        assert [column in note for note in table.notes + lines.notes] == [True, True] * count


@pytest.mark.parametrize(
    "command",
    [
        "trace",
        "simulate --layout combined=1",
        "goodput --layout combined=1 --ttft 1ms --duration 5s",
    ],
)
def test_each_command_takes_the_names_of_columns(capsys, tmp_path, command):
    (tmp_path / "t").write_text("at,in,out,images\n0,300,2,1\n60,900,2,0\n")
    flags = "--trace", tmp_path / "t", "--columns", "time=at, prompt=in,output=out", "--time-unit=s"
    code, _, err = lab(capsys, *command.split(), *flags)
    assert (code, "'images' changes the load" in err) == (0, True), err


def test_a_sample_of_an_aiperf_trace_adds_the_history_only_once(capsys, tmp_path):
    path = write_jsonl(tmp_path / "t", [turn("a", 300), turn("a", 150, delay=2000)])
    sample = lab_json(capsys, "trace", "sample", path, "--fraction=1", "--output", tmp_path / "s")
    assert (sample["prompt_tokens"]["max"], sample["think_s"]["max"]) == (480, 2)


@pytest.mark.parametrize("columns", ["prompt=a", "prompt=a,output=b,size=c", "prompt=a,output"])
def test_bad_names_of_columns_are_bad_usage(capsys, columns):
    code, _, err = lab(capsys, "trace", "t", "--columns", columns)
    assert (code, "argument --columns" in err) == (2, True)


CHATS = {"columns": Columns(time="at", prompt="in", output="out", conversation="chat")}


@pytest.mark.parametrize("missing", ["", "NULL", "None", "nan", "N/A", "\\N"])
def test_an_exported_missing_value_joins_no_conversation(read, missing):
    rows = [{"at": at, "in": 300, "out": 20, "chat": missing} for at in (1, 2)]
    lines = ["at,in,out,chat", f"1,300,20,{missing}", f"2,300,20,{missing}"]
    for source in (rows, lines):
        assert len(read(*source, **CHATS, time_unit="s").conversations) == 2


def test_a_csv_s_turns_that_do_not_grow_are_doubted(tmp_path, capsys):
    (path := tmp_path / "t.csv").write_text("at,in,out,chat\n1,1000,20,a\n9,200,20,a\n")
    named = "--columns=time=at,prompt=in,output=out,conversation=chat", "--time-unit=s"
    assert "--turn-lengths new" in lab(capsys, "trace", path, *named)[2]
    assert "turn-lengths" not in lab(capsys, "trace", path, *named, "--turn-lengths=whole")[2]


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"at": 1, "Chat": "a"}, "no record has `chat`"),
        ({"at": "2025-03-04T10:15:01Z", "chat": "a"}, "`at` must be a number"),
    ],
)
def test_a_named_field_that_cannot_be_read_is_named(read, record, said):
    with pytest.raises(InputError, match=said):
        read({"in": 300, "out": 20, **record}, **CHATS, time_unit="s")
