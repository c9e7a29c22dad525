"""What the operator tells routers, so that they can keep `maxStall`."""

import pytest

from epd_operator.desired.router import router_template
from tests.operator.building import SETTINGS, container_of, target_of
from tests.support.clusters import pool


@pytest.mark.parametrize(
    ("args", "slo", "told"),
    [
        (["--max-num-batched-tokens", "2048"], {"maxStall": "500ms"}, True),
        (["--max-num-batched-tokens=2048"], {"ttft": "2s"}, False),
        ([], {"maxStall": "500ms"}, False),
    ],
)
def test_routers_learn_the_size_of_a_step_where_it_is_stated_and_matters(args, slo, told):
    cluster = target_of(pool(args=args), slo=slo).cluster
    flags = container_of(router_template(cluster, SETTINGS, "chat"))["args"]
    steps = [flag for flag in flags if "batched" in flag]
    assert steps == ["--max-num-batched-tokens=2048"] * told
