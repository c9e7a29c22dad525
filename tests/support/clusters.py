"""InferenceCluster manifests, and reading their status back."""

from e2e.sandbox.host import SandboxError, wait_for
from epd_core import labels
from epd_core.resource import API_VERSION, KIND
from epd_operator.manifest import merge


def pool(name="main", role="combined", replicas=1, **fields):
    return {"name": name, "role": role, "replicas": replicas, **fields}


def manifest(*pools, name="chat", namespace="default", annotations=None, **spec):
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"name": name, "namespace": namespace, "annotations": annotations or {}},
        "spec": {"model": {"name": "org/model"}, "pools": list(pools) or [pool()], **spec},
    }


def endpoint_manifest(splits, /, name="api", namespace="default", **spec):
    """`splits` gives each model its clusters' weights."""
    models = [
        {"name": model, "clusters": [{"name": n, "weight": w} for n, w in weights.items()]}
        for model, weights in splits.items()
    ]
    return {
        "apiVersion": API_VERSION,
        "kind": "InferenceEndpoint",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"models": models, **spec},
    }


def condition_of(resource, kind):
    """The condition, if it describes the present spec."""
    conditions = resource.get("status", {}).get("conditions", [])
    current = (
        c for c in conditions if c["observedGeneration"] == resource["metadata"]["generation"]
    )
    return next((c for c in current if c["type"] == kind), {})


class Cluster:
    """One InferenceCluster on a real API server, driven through kubectl."""

    short_name, label = "ic", labels.CLUSTER

    def __init__(self, kube, resource):
        self.kube = kube
        self.resource = resource
        self.name = resource["metadata"]["name"]
        self.namespace = resource["metadata"]["namespace"]
        kube.apply(resource)

    def kubectl(self, *args, **options):
        return self.kube.kubectl("--namespace", self.namespace, *args, **options)

    def get(self, *args):
        return self.kube.get(*args, "--namespace", self.namespace)

    def edit(self, **spec):
        self.resource = merge(self.resource, {"spec": spec})
        self.kube.apply(self.resource)

    def annotate(self, key, value):
        self.kubectl("annotate", self.short_name, self.name, f"{key}={value}", "--overwrite")

    def status(self):
        return self.get(self.short_name, self.name).get("status", {})

    def children(self, kinds, component=None):
        selector = f"{self.label}={self.name}"
        selector += f",{labels.COMPONENT}={component}" if component else ""
        return self.get(kinds, "--selector", selector)["items"]

    def engines(self):
        return self.children("pods", labels.ENGINE)

    def engine_uids(self):
        return {pod["metadata"]["uid"] for pod in self.engines()}

    def events(self):
        listed = self.get("events", "--field-selector", f"involvedObject.name={self.name}")
        return [(event["reason"], event["message"]) for event in listed["items"]]

    def wait(self, probe, what, timeout_s=180):
        try:
            return wait_for(probe, what, timeout_s=timeout_s, interval_s=0.5)
        except SandboxError as error:
            described = self.kubectl("describe", self.short_name, self.name, check=False).stdout
            pods = self.kubectl("get", "pods,jobs", "--output=wide", check=False).stdout
            raise AssertionError(f"{error}\n{described}\n{pods}") from None

    def wait_for(self, kind, reason, saying="", timeout_s=180):
        """The condition's message, once it has that reason."""

        def message():
            found = condition_of(self.get(self.short_name, self.name), kind)
            return found.get("reason") == reason and saying in found["message"] and found["message"]

        return self.wait(message, f"{kind} to be {reason} {saying}", timeout_s)

    def wait_for_engines(self, count):
        def listed():
            pods = self.engines()
            return len(pods) == count and [pods]

        return self.wait(listed, f"{count} engine pods")[0]


class Endpoint(Cluster):
    short_name, label = "ie", labels.ENDPOINT
