"""The real operator, as a process with the chart's own rights, on an API server with no nodes."""

import subprocess
import sys

import httpx

from e2e.sandbox.host import free_port, wait_for

CHART = "helm/elasticpd"
RELEASE = "elasticpd"
HOME = "elasticpd-system"


def install_chart(kube, *args, release=RELEASE, namespace=HOME):
    kube.helm(
        "upgrade",
        "--install",
        release,
        CHART,
        f"--namespace={namespace}",
        "--create-namespace",
        *args,
    )
    kube.kubectl("wait", "crd/inferenceclusters.elasticpd.dev", "--for=condition=Established")


def allowed(kube, account, namespace, questions):
    """Those of the `kubectl auth can-i` questions that are answered with yes."""

    def may(question):
        asked = ("auth", "can-i", *question.split(), "-n", namespace)
        return kube.kubectl(*asked, f"--as=system:serviceaccount:{account}", check=False)

    return [question for question in questions if may(question).returncode == 0]


class Operator:
    """A context manager. `client` is a Kube whose credentials the operator uses."""

    def __init__(self, client, log_path, *flags, namespace=HOME, image="elasticpd:test"):
        self.port = free_port()
        self.log_path = log_path
        command = [sys.executable, "-m", "epd_operator", f"--namespace={namespace}"]
        command += [f"--router-image={image}", f"--port={self.port}", *flags]
        with log_path.open("ab") as log:
            self.process = subprocess.Popen(command, env=client.env, stdout=log, stderr=log)

    def __enter__(self):
        try:
            wait_for(lambda: self.fetch("/readyz").is_success, "the operator")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self.process.wait()

    def fetch(self, path):
        assert self.process.poll() is None, self.log_path.read_text()
        try:
            # There is no TLS, and loading the authorities for it would cost more than the call.
            url = f"http://127.0.0.1:{self.port}{path}"
            return httpx.get(url, verify=False, trust_env=False, timeout=30)
        except httpx.TransportError:
            return httpx.Response(503)

    def leads(self):
        return "epd_operator_leader 1.0" in self.fetch("/metrics").text
