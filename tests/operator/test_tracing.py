import pytest

from epd_operator.desired.router import router_template
from epd_operator.errors import SpecError
from epd_proxy.cli import read_config
from tests.operator.building import SETTINGS, container_of, target_of, variable
from tests.support.clusters import pool


def test_routers_get_the_collector_and_engines_stay_as_they_are():
    tracing = {"endpoint": "http://collector:4318", "sampleRatio": 0}
    traced, plain = target_of(pool(), router={"tracing": tracing}), target_of(pool())
    pod = router_template(traced.cluster, SETTINGS, "chat")
    config = read_config(container_of(pod)["args"])
    assert (config.tracing_endpoint, config.tracing_sample_ratio) == tuple(tracing.values())
    assert "k8s.pod.name=$(POD_NAME)" in variable(pod, "OTEL_RESOURCE_ATTRIBUTES")["value"]
    assert traced.templates == plain.templates
    assert "trac" not in str(router_template(plain.cluster, SETTINGS, "chat"))


@pytest.mark.parametrize(
    "url", ["collector:4318", "http://a:b@collector", "http://collector:65536"]
)
def test_a_url_that_a_router_would_refuse_is_refused_in_the_spec(url):
    with pytest.raises(SpecError, match=r"router\.tracing\.endpoint"):
        target_of(pool(), router={"tracing": {"endpoint": url}})
