"""What the operator tells routers, so that streams outlive their engines."""

import pytest

from epd_core import labels
from epd_operator.desired.router import router_template
from tests.operator.building import SETTINGS, container_of, target_of
from tests.support.clusters import pool


def router_flags(**router):
    cluster = target_of(pool(), router=router).cluster
    return set(container_of(router_template(cluster, SETTINGS, "chat"))["args"])


def test_routers_get_the_idle_timeout_only_if_it_is_set():
    assert router_flags(idleTimeout="2m") - router_flags() == {"--idle-timeout=120"}


def test_routers_get_a_flag_that_a_released_one_lacks_only_if_resuming_is_off():
    assert router_flags(resume=False) - router_flags() == {"--no-resume"}


def weights_key(args=(), **spec):
    (template,) = target_of(pool(args=list(args)), **spec).templates.values()
    return template["metadata"]["labels"][labels.WEIGHTS_KEY]


@pytest.mark.parametrize(
    ("edit", "same"),
    [
        ({"engine": {"image": "vllm/vllm-openai:v9"}}, True),
        ({"args": ["--block-size=64", "--max-num-seqs=8", "--dtype=auto"]}, True),
        ({"args": ["--quantization=fp8"]}, False),
        ({"args": ["--chat_template", "other.jinja"]}, False),
        ({"model": {"name": "org/other"}}, False),
    ],
)
def test_the_weights_key_changes_only_with_the_model(edit, same):
    assert (weights_key(**edit) == weights_key()) is same
