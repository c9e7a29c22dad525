"""Two SDKs use two models at one address while a canary takes over and its routers are replaced."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

import openai
import pytest
from anthropic import Anthropic

from e2e.endpoint import uid_of
from e2e.sandbox.images import ENGINE_IMAGE
from e2e.traefik import traefik
from epd_core import labels
from tests.support.clusters import Cluster, Endpoint, endpoint_manifest, manifest

HOST = "api.example.test"
CONVERSATIONS = 500
MAX_BACKGROUND_ROUNDS = 2000


class Clients:
    """Neither retries. Each call returns the cluster that gave a whole answer."""

    def __init__(self, stack, url, key):
        options = {"api_key": key, "max_retries": 0, "default_headers": {"host": HOST}}
        self.openai = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", **options))
        self.anthropic = stack.enter_context(Anthropic(base_url=url, **options))

    def ask(self, number, model, tokens):
        messages = [{"role": "user", "content": f"Question {number}"}]
        asked = {"model": model, "messages": messages, "max_tokens": tokens}
        if number % 2:
            with self.anthropic.messages.stream(**asked) as stream:
                assert stream.get_final_message().stop_reason
        else:
            with self.openai.chat.completions.create(**asked, stream=True) as stream:
                assert list(stream)[-1].choices[0].finish_reason
        return stream.response.headers["x-epd-cluster"]

    def on_canary(self, conversations):
        with ThreadPoolExecutor(6) as pool:
            sides = pool.map(lambda number: self.ask(number, "chat", 1), range(conversations))
            return {number for number, side in enumerate(sides) if side == "chat-next"}

    @contextmanager
    def streaming(self):
        """Both SDKs keep a stream of each model open. A failure is raised on leaving."""
        stop, numbers = threading.Event(), count(CONVERSATIONS, 2)

        def keep_asking(model, sdk):
            rounds = (number for number in range(MAX_BACKGROUND_ROUNDS) if not stop.is_set())
            return [self.ask(next(numbers) + sdk, model, 60) for _ in rounds]

        with ThreadPoolExecutor(4) as pool:
            running = [pool.submit(keep_asking, m, sdk) for m in ("chat", "code") for sdk in (0, 1)]
            try:
                yield
            finally:
                stop.set()
        assert all(each.result() for each in running)


def models(canary):
    split = {"chat": 100 - canary, "chat-next": canary}
    return endpoint_manifest({"chat": split, "code": {"coder": 1}})["spec"]["models"]


def test_a_canary_takes_over_behind_traefik_and_no_request_fails(site, kube, namespace):
    keys = ("--from-literal=search=sesame", "--from-literal=own=private")
    kube.kubectl("create", "secret", "generic", "keys", *keys, "--namespace", namespace)
    clusters = {}
    for name in ("chat", "chat-next", "coder"):
        locked = {"apiKeySecret": {"name": "keys", "key": "own"}} if name == "coder" else {}
        spec = {
            "model": {"name": "org/model", "servedName": f"{name}-weights"},
            "engine": {"image": ENGINE_IMAGE},
            "router": {"replicas": 1, **locked},
            "precheck": {"policy": "skip"},
        }
        clusters[name] = Cluster(kube, manifest(name=name, namespace=namespace, **spec))
    tenants = [{"name": "search", "keySecret": {"name": "keys", "key": "search"}}]
    spec = {"models": models(10), "tenants": tenants, "ingress": {"host": HOST}}
    endpoint = Endpoint(kube, endpoint_manifest({}, namespace=namespace, **spec))

    def routers():
        pods = endpoint.children("pods")
        return {uid_of(pod) for pod in pods if "deletionTimestamp" not in pod["metadata"]}

    with traefik(site) as url, ExitStack() as stack:
        endpoint.wait_for("Ready", "Serving")
        # Only routers that run can tell whether the canary has the forward key too.
        endpoint.wait_for("Degraded", "Healthy")
        clients, first_routers = Clients(stack, url, "sesame"), routers()
        for listing in (clients.openai.models.list(), clients.anthropic.models.list()):
            assert [model.id for model in listing] == ["chat", "code"]
        with pytest.raises(openai.AuthenticationError):
            Clients(stack, url, "private").ask(0, "code", 1)

        with clients.streaming():
            before = set()
            for weight, conversations in ((10, CONVERSATIONS), (50, CONVERSATIONS), (100, 100)):
                endpoint.edit(models=models(weight))
                endpoint.wait_for("Progressing", "Complete", timeout_s=45)
                on_canary = clients.on_canary(conversations)
                share = 100 * len(on_canary) / conversations
                print(f"At weight {weight}, the canary had {share:.1f}% of {conversations}.")
                assert abs(share - weight) <= 3
                assert {number for number in before if number < conversations} <= on_canary
                before = on_canary
            assert routers() == first_routers

            endpoint.edit(requestLog=True)
            endpoint.wait_for("Progressing", "Complete")
            endpoint.wait(lambda: len(endpoint.children("pods")) == 2, "the old routers to go")
            assert routers().isdisjoint(first_routers)

    (router,) = clusters["coder"].children("pods", labels.ROUTER)
    path = f"/api/v1/namespaces/{namespace}/pods/{router['metadata']['name']}:9000/proxy/metrics"
    assert 'tenant="search"' in kube.kubectl("get", "--raw", path).stdout
    endpoint.kubectl("delete", "ie", "api")
    endpoint.wait(lambda: not endpoint.children("deploy,svc,cm,ingress"), "its children to go")
