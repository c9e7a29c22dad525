"""A real Traefik as the sandbox's ingress controller. It runs beside the control plane."""

from contextlib import contextmanager

from e2e.sandbox import network, tools
from e2e.sandbox.cluster import KUBECONFIG_INSIDE
from e2e.sandbox.supervisor import Services

PORT = 8480


@contextmanager
def traefik(site):
    """Yields a loopback URL that leads to it."""
    program = tools.conda_prefix("traefik", ("traefik==3.7.1",)) / "bin/traefik"
    command = ["env", f"KUBECONFIG={KUBECONFIG_INSIDE}", str(program)]
    command += [f"--entrypoints.web.address={network.CONTROL_IP}:{PORT}"]
    command += ["--providers.kubernetesingress", "--global.checknewversion=false"]
    services = Services(site.folder)
    services.start("traefik", command)
    try:
        with site.reach(network.CONTROL_IP, PORT) as url:
            yield url
    finally:
        services.stop("traefik")
