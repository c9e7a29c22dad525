"""kubectl and helm, bound to one kubeconfig."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from e2e.sandbox import tools
from e2e.sandbox.host import run, wait_for

Manifest = dict[str, Any]


class Kube:
    """A failed command raises SandboxError with its output, unless `check` is false."""

    def __init__(self, kubeconfig: Path) -> None:
        self.kubeconfig = kubeconfig

    @property
    def env(self) -> dict[str, str]:
        """The environment for a process that should use this cluster."""
        return os.environ | {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.kubeconfig.parent / "kubectl-cache"),
            # By default Go's programs spend much of their start on collecting garbage.
            "GOGC": "400",
        }

    def kubectl(
        self, *args: str | Path, stdin: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        program = tools.kubernetes() / "bin/kubectl"
        return run(program, *args, stdin=stdin, env=self.env, check=check)

    def helm(self, *args: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
        return run(tools.kubernetes() / "bin/helm", *args, env=self.env, check=check)

    def get(self, *args: str) -> Any:
        """`kubectl get ARGS`, parsed."""
        return json.loads(self.kubectl("get", *args, "--output=json").stdout)

    def apply(self, *manifests: Manifest) -> None:
        listed = {"apiVersion": "v1", "kind": "List", "items": manifests}
        self.kubectl("apply", "--filename=-", stdin=json.dumps(listed))

    def is_ready(self) -> bool:
        probe = self.kubectl("get", "--raw=/readyz", "--request-timeout=5s", check=False)
        return probe.returncode == 0

    def wait_until_ready(self) -> None:
        wait_for(self.is_ready, "the API server", interval_s=0.5)

    def create_namespace(self, name: str) -> None:
        """With its default service account, without which pods are refused."""
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        # The controller manager, where there is one, may get there first.
        self.kubectl("create", "serviceaccount", "default", "--namespace", name, check=False)
        self.get("serviceaccount", "default", "--namespace", name)

    def as_service_account(self, namespace: str, name: str) -> "Kube":
        """A client with only that existing account's rights."""
        token = self.kubectl("create", "token", name, "--namespace", namespace, "--duration=24h")
        config = json.loads(
            self.kubectl("config", "view", "--flatten", "--minify", "--output=json").stdout
        )
        config["users"][0]["user"] = {"token": token.stdout.strip()}
        config["contexts"][0]["context"]["namespace"] = namespace
        path = self.kubeconfig.with_name(f"kubeconfig-{namespace}-{name}")
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))
        return Kube(path)
