import json
from importlib import resources

import pytest

from epd_core.roles import KvRole
from epd_core.vllm_flags import SHORT_NAMES
from epd_lab.cli import main
from epd_lab.engine.options.config import configure
from epd_lab.errors import InputError

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


@pytest.mark.parametrize(
    "argv",
    [
        ["serve", "org/model", "--max-model-len", "4096"],
        ["org/model", "--max_model_len=4K"],
        ["--model", "org/model", "--max_model_len", "4.096k"],
    ],
)
def test_vllms_spellings_mean_the_same(argv):
    config = configure(argv, {})
    assert (config.served_names, config.max_model_len) == (["org/model"], 4096)


def test_every_short_name_of_vllm_s_is_known():
    table = resources.files("epd_lab.engine.options").joinpath("vllm_flags.txt").read_text()
    names = [line.split()[0].split(",") for line in table.splitlines()]
    short = {n: row[0][2:] for row in names for n in row[1:] if not n.startswith("--")}
    assert short | {"-O": "optimization-level"} == SHORT_NAMES


def test_dotted_keys_build_a_json_flag():
    argv = [
        *("--kv-transfer-config.kv_connector", "NixlConnector"),
        "--kv_transfer_config.kv_role=kv_consumer",
        "--kv-transfer-config.kv_connector_extra_config.kv_lease_duration=7",
        "--kv-transfer-config.kv_connector_extra_config.backends+=UCX,GDS",
    ]
    transfer = configure(argv, {}).transfer
    assert transfer.kv_role is KvRole.CONSUMER
    assert transfer.kv_connector_extra_config == {
        "kv_lease_duration": 7,
        "backends": ["UCX", "GDS"],
    }


def test_the_command_line_wins_over_a_config_file(tmp_path):
    file = tmp_path / "serve.yaml"
    file.write_bytes(
        b"\xef\xbb\xbfmodel: m\r\nport: 1234\r\nmax_num_seqs: 3\r\napi-key: [a, b]\r\n"
    )
    config = configure(["--port=4321", "--config", str(file)], {})
    assert (config.model, config.port, config.limits.max_num_seqs) == ("m", 4321, 3)
    assert config.api_keys == ["a", "b"]


def test_a_multi_connector_hands_off_through_its_child():
    store = {"kv_connector": "Store", "kv_connector_module_path": "x.y", "kv_role": "kv_both"}
    children = {"connectors": [store, NIXL | {"kv_role": "kv_producer"}]}
    multi = NIXL | {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
    assert (
        configure([f"--kv-transfer-config={json.dumps(multi)}"], {}).transfer.kv_role
        == "kv_producer"
    )


@pytest.mark.parametrize(
    ("argv", "kv_blocks", "max_model_len"),
    [
        ([], 415_000 // 16, 262_144),
        (["--num-gpu-blocks-override=10", "--block-size=32"], 10, 320),
        (["--kv-cache-memory-bytes=3G", "--max-model-len=auto"], 2048, 32_768),
    ],
)
def test_the_pool_comes_from_the_profile_or_the_flags(argv, kv_blocks, max_model_len):
    config = configure(argv, {})
    assert (config.limits.kv_blocks, config.max_model_len) == (kv_blocks, max_model_len)


def test_a_flag_wins_over_its_variable():
    def overhead_s(*argv):
        return configure(list(argv), {"EPD_SIM_TIME_SCALE": "0.5"}).predictor.request_overhead_s

    assert (overhead_s(), overhead_s("--sim-time-scale=2")) == (0.021, 0.084)


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        ("--swap-space 4", "unrecognized arguments: --swap-space"),
        ("--max-num-seqs 0", "--max-num-seqs must be at least 1"),
        ("--max-model-len 1.5K", "--max-model-len: invalid size"),
        ("--max-model-len 1M", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
        ("--max-model-len 999 --num-gpu-blocks-override 4", "more KV cache than the 64 tokens"),
        ("--max-num-batched-tokens 4 --max-num-seqs 8", "greater than or equal to max_num_seqs"),
        ("--gpu-memory-utilization 90", "at most 1"),
        ("--port 70000", "--port must be"),
        ("--kv-transfer-config []", "Expected `object`"),
        ('--kv-transfer-config {"kv_connector":"Nixl","kv_role":"kv_both"}', "Unsupported"),
        ("--kv-events-config.hwm", "expected one argument"),
        ("--lora-modules sql", "NAME=PATH"),
        ("--data-parallel-size 2 --data-parallel-rank 0", "not simulated"),
        ("--profile nope", "neither a file nor one of"),
        ("--config /no/such.yaml", "cannot read"),
        ("--sim-time-scale -1", "--sim-time-scale: invalid"),
    ],
)
def test_a_bad_flag_is_named_and_exits_with_2(argv, complaint, capsys):
    assert main(["engine", "model", *argv.split()]) == 2
    assert complaint in capsys.readouterr().err


def test_a_service_named_vllm_stops_the_engine():
    with pytest.raises(InputError, match="enableServiceLinks"):
        configure([], {"VLLM_PORT": "tcp://10.0.0.1:8000"})
