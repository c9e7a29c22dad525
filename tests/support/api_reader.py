"""`kubectl get --output=json` without the process, which costs a tenth of a second each poll."""

import argparse
import json
import ssl
from base64 import b64decode

import httpx

from e2e.sandbox.host import SandboxError

_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"

_ARGUMENTS = argparse.ArgumentParser("kubectl get")
_ARGUMENTS.add_argument("kinds")
_ARGUMENTS.add_argument("name", nargs="?")
_ARGUMENTS.add_argument("-n", "--namespace", default="default")
_ARGUMENTS.add_argument("-A", "--all-namespaces", action="store_true")
_ARGUMENTS.add_argument("-l", "--selector", default="")
_ARGUMENTS.add_argument("--field-selector", default="")


class ApiReader:
    def __init__(self, kubeconfig):
        config = json.loads(kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        authority = b64decode(cluster["certificate-authority-data"]).decode()
        self.http = httpx.Client(
            base_url=cluster["server"],
            headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
            verify=ssl.create_default_context(cadata=authority),
            timeout=60,
            trust_env=False,
        )
        self._resources = {}

    def get(self, *args):
        asked = _ARGUMENTS.parse_args(args)
        kinds, _, name = asked.kinds.partition("/")
        if name := name or asked.name:
            return self._fetch(f"{self._locate(kinds, asked)[0]}/{name}")
        selectors = {"labelSelector": asked.selector, "fieldSelector": asked.field_selector}
        items = []
        for kind in kinds.split(","):
            path, identity = self._locate(kind, asked)
            items += [identity | item for item in self._fetch(path, params=selectors)["items"]]
        return {"items": items}

    def _locate(self, kind, asked):
        """The collection's path, and the two fields that a list leaves out of its items."""
        if kind.lower() not in self._resources:
            self._discover()
        if kind.lower() not in self._resources:
            raise SandboxError(f"The server has no resource type {kind}")
        api_version, resource = self._resources[kind.lower()]
        path = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
        if resource["scope"] == "Namespaced" and not asked.all_namespaces:
            path += f"/namespaces/{asked.namespace}"
        identity = {"apiVersion": api_version, "kind": resource["responseKind"]["kind"]}
        return f"{path}/{resource['resource']}", identity

    def _discover(self):
        # The core group comes first, and wins where two groups use one name.
        for root in ("/api", "/apis"):
            for group in self._fetch(root, headers={"Accept": _DISCOVERY})["items"]:
                suffix, preferred = group["metadata"].get("name", ""), group["versions"][0]
                api_version = f"{suffix}/{preferred['version']}".lstrip("/")
                for resource in preferred.get("resources", ()):
                    names = [resource["resource"], resource["singularResource"]]
                    for name in names + resource.get("shortNames", []):
                        for spelling in (name, f"{name}.{suffix}"):
                            self._resources.setdefault(spelling, (api_version, resource))

    def _fetch(self, path, **options):
        reply = self.http.get(path, **options)
        if not reply.is_success:
            raise SandboxError(f"GET {path} gave {reply.status_code}: {reply.text}")
        return reply.json()
