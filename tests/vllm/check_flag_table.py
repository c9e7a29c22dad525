"""Runs only against real vLLM, so its name keeps it out of `make test`."""

import pytest

from tests.contract.stack import ROOT
from tests.contract.test_examples import ask_real_parser


@pytest.mark.slow
def test_the_simulated_engine_knows_exactly_the_flags_of_vllm(tmp_path):
    ours = ROOT / "lab" / "epd_lab" / "engine" / "options" / "vllm_flags.txt"
    assert ours.read_text() == ask_real_parser("flags", tmp_path / "vllm_flags.txt")
