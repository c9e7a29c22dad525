"""A running cluster, as its users and its monitoring see it."""

import json
import subprocess
from contextlib import contextmanager
from functools import cached_property

from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from e2e.sandbox import tools
from e2e.sandbox.host import free_port
from epd_core import labels
from tests.support.clusters import Cluster


def name_of(pod):
    return pod["metadata"]["name"]


def uid_of(pod):
    return pod["metadata"]["uid"]


@contextmanager
def port_forward(kube, namespace, service, port):
    local = free_port()
    command = [tools.kubernetes() / "bin/kubectl", "port-forward", "--namespace", namespace]
    command += [f"service/{service}", f"{local}:{port}"]
    with subprocess.Popen(command, env=kube.env, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield f"http://127.0.0.1:{local}"
        finally:
            process.terminate()


class EndToEnd(Cluster):
    def __init__(self, kube, resource, connect):
        super().__init__(kube, resource)
        self._connect = connect

    @cached_property
    def url(self):
        return self._connect(f"{self.name}-router")

    def openai(self, api_key="none"):
        return OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def ask(self, prompt="Hello", model="chat"):
        with self.openai() as client:
            messages = [{"role": "user", "content": prompt}]
            reply = client.chat.completions.create(model=model, messages=messages, max_tokens=4)
        return reply.choices[0].message.content

    def wait_until_complete(self, timeout_s=300):
        self.wait_for("Progressing", "Complete", timeout_s=timeout_s)
        return self.wait_for_engines(sum(p["replicas"] for p in self.resource["spec"]["pools"]))

    def pool(self, name):
        return [pod for pod in self.engines() if pod["metadata"]["labels"][labels.POOL] == name]

    def nodes_in_use(self):
        return {pod["spec"].get("nodeName") for pod in self.engines()} - {None}

    def fetch(self, pod, port, path):
        """Through the API server's proxy, which reaches any cluster's pods."""
        url = f"/api/v1/namespaces/{self.namespace}/pods/{name_of(pod)}:{port}/proxy{path}"
        return self.kubectl("get", "--raw", url).stdout

    def metric(self, pod, name, port=8000, **wanted):
        families = text_string_to_metric_families(self.fetch(pod, port, "/metrics"))
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if wanted.items() <= s.labels.items())

    def moves(self, **wanted):
        routers = self.children("pods", labels.ROUTER)
        return sum(self.metric(pod, "epd_router_moves_total", 9000, **wanted) for pod in routers)

    def router_states(self):
        """For each router, what it knows of each engine, by pod name."""
        return [
            {
                entry["pod"]: entry
                for entry in json.loads(self.fetch(pod, 9000, "/state"))["engines"]
            }
            for pod in self.children("pods", labels.ROUTER)
        ]

    def routed_to(self):
        """The pods to which every router sends requests."""
        routable = [
            {pod for pod, e in state.items() if e["routable"]} for state in self.router_states()
        ]
        return set.intersection(*routable)
