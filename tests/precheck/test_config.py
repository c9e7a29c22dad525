import json
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from epd_precheck.arguments import build_parser, chosen_config
from epd_precheck.config import KEYS, BandwidthConfig, Config
from epd_precheck.summary import ConfigError, validate_config

YAML = "# Nœuds H100\nkernel_min: 5.10\nbandwidth:\n  shard_sizes: [180k, 4096]\n  rw_ratio: 010\n"
JSON = '{\n"kernel_min": 5.10,\n"bandwidth": {"shard_sizes": ["180k", 4096], "rw_ratio": 10}\n}\n'


def config_of(*arguments):
    return chosen_config(build_parser().parse_args(list(map(str, arguments))))


def test_the_defaults():
    sweep = BandwidthConfig(
        shard_sizes=(184320, 8388608),
        worker_counts=(1, 8, 16),
        engines=("psync", "aio"),
        modes=("dump", "read", "mix"),
        threshold_gb=8.0,
        block_number=32,
        shard_number=1,
        rw_ratio=4,
        dump_epochs=8,
        load_epochs=8,
        mixed_epochs=8,
        barrier_timeout=60,
        combo_timeout=120,
        aio_queue_depth=4096,
    )
    assert config_of() == Config(None, "5.10", 8.0, "25.2.0", 512, 0, (), 20, sweep)


def test_later_files_win_key_by_key_and_flags_win_over_all(tmp_path):
    first = {"shm_min_gib": 1.5, "kernel_min": "5.4", "bandwidth": {"rw_ratio": 2, "modes": "read"}}
    (tmp_path / "first.json").write_text(json.dumps(first))
    second = '{"kernel_min": "6.1", "bandwidth": {"rw_ratio": 3, "threshold_gb": 1}}'
    config = config_of("--threshold", 2, "--config", tmp_path / "first.json", "--config", second)
    assert (config.shm_min_gib, config.kernel_min) == (1.5, "6.1")
    sweep = config.bandwidth
    assert (sweep.modes, sweep.rw_ratio, sweep.threshold_gb) == (("read",), 3, 2)


def test_quick_halves_the_epochs_to_at_least_one():
    sweep = config_of("--quick", "--dump-epochs", 1, "--load-epochs", 5).bandwidth
    assert (sweep.dump_epochs, sweep.load_epochs, sweep.mixed_epochs) == (1, 2, 4)


def test_sizes_are_base_1024_in_every_spelling():
    sizes = config_of("--shard-sizes", "180k, 1Ki,4MiB,8M,2kb,1.5m,512,1G,").bandwidth.shard_sizes
    assert sizes == (184320, 1024, 4 << 20, 8 << 20, 2048, 3 << 19, 512, 1 << 30)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"), [("c.yaml", YAML), ("c.JSON", JSON), ("conf", YAML), ("conf", JSON)]
)
def test_files_are_read_as_they_were_typed(tmp_path, name, text, newline, encoding):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    config = config_of("--config", tmp_path / name)
    assert config.kernel_min == "5.10"
    assert (config.bandwidth.shard_sizes, config.bandwidth.rw_ratio) == ((184320, 4096), 10)


def test_an_empty_file_is_noted(tmp_path, capsys):
    (tmp_path / "c.json").write_text("\n")
    assert config_of("--config", tmp_path / "c.json") == config_of()
    assert "c.json is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.json", b'{"kernal_min": "5.4"}', "kernal_min: unknown key (did you mean kernel_min?)"),
        ("c.json", b'{"threshold_gb": 1}', "did you mean bandwidth.threshold_gb?"),
        ("c.json", b'{"a": 1, "bandwidth": {"b": 1}}', "a: unknown key; bandwidth.b: unknown key"),
        ("c.json", b'{"shm_min_gib": 1, "shm_min_gib": 2}', "shm_min_gib: given twice"),
        ("c.json", b'{"shm_min_gib": NaN}', "shm_min_gib: expected a number"),
        ("c.json", b'{"shm_min_gib": true}', "shm_min_gib: expected a number"),
        ("c.json", b'{"bandwidth": [1]}', "bandwidth: expected keys and values"),
        ("c.json", b'{"bandwidth": {"modes": []}}', "bandwidth.modes: expected at least one"),
        ("c.json", b"[1]", "expected keys and values"),
        ("c.json", b'{\n"shm_min_gib": 1 2}', "not valid JSON at line 2"),
        pytest.param("c.json", b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("c.json", b" " * (2**20 + 1), "larger than 1 MiB", id="large"),
        ("c.yaml", b"shm_min_gib: 1,5\n", "shm_min_gib: expected a number"),
        ("c.yaml", b"shm_min_gib:\n", "got nothing"),
        ("c.yaml", b"shm_min_gib: 1\nshm_min_gib: 2\n", "shm_min_gib: given twice"),
        ("c.yaml", b"bandwidth:\n\trw_ratio: 1\n", "not valid YAML at line 2"),
        ("c.yaml", b"kernel_min:\xc2\xa05.4\nshm_min_gib: 1\n", r"kernel_min:\xa05.4"),
        ("c.yaml", b"shm_min_gib: 1\n---\nshm_min_gib: 2\n", "several YAML documents"),
        ("c.yaml", b"\n# caf\xe9\n", "line 2 is not UTF-8"),
        ("c.yaml", b"bandwidth: !!map fast\n", "not valid YAML at line 1"),
        ("c.yaml", b"\x00\x01", "not valid YAML"),
        ("c.yaml", b"shm_min_gib: !!bool maybe\n", "shm_min_gib: expected a number"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(machine, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    run = machine.run("--json", "--config", tmp_path / name)
    assert (run.code, run.out) == (2, "")
    assert name in run.err
    assert message in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config missing.json", "missing.json: No such file"),
        ("--workers 0", "--workers: expected a whole number"),
        ("--workers 1.5", "--workers: expected a whole number"),
        ("--shard-sizes 8x", "--shard-sizes: expected a size"),
        ("--shard-sizes 2g", "--shard-sizes: expected a size"),
        ("--engines uring", "one of psync, aio"),
        ("--modes write", "one of dump, read, mix"),
        ("--modes mix --rw-ratio 0", "nothing to measure"),
        ("--threshold -1", "--threshold: expected a number"),
        ("--kernel-min new", "--kernel-min: expected a version"),
        ("--kernel-min 5,10", "--kernel-min: expected a version"),
        ("--connector lmcache", "one of nixl, mooncake, ucm"),
        ("--only gpu", "accelerator_driver"),
        ("--only bandwidth --skip-bandwidth", "no check to run"),
        ("--summary-file /no/such/folder/summary", "--summary-file: cannot write"),
    ],
)
def test_a_bad_flag_is_refused_with_the_cause(machine, arguments, message):
    run = machine.run(*arguments.split())
    assert (run.code, run.out) == (2, "")
    assert message in run.err


def test_yaml_without_pyyaml_says_what_to_do(machine, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    (tmp_path / "c.yml").write_text("shm_min_gib: 1")
    run = machine.run("--config", tmp_path / "c.yml")
    assert run.code == 2
    assert "PyYAML" in run.err


def test_a_version_that_was_already_parsed_as_a_number_is_refused():
    validate_config({"kernel_min": "5.10", "shm_min_gib": 0.5})
    with pytest.raises(ConfigError, match=r"kernel_min: .* put it in quotes"):
        validate_config({"kernel_min": 5.10})


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("0123456789.,kme- ²\0"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@settings(
    derandomize=True, max_examples=200, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(st.sampled_from(KEYS), VALUES)
def test_what_the_operator_accepts_the_tool_accepts(key, value):
    section, _, name = key.rpartition(".")
    document = {section: {name: value}} if section else {name: value}
    try:
        validate_config(document)
    except ConfigError:
        return
    assert isinstance(config_of("--config", json.dumps(document)), Config)
