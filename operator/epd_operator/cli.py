"""The `epd-operator` command. The Helm chart sets every flag."""

import argparse
import asyncio
import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version

from epd_operator.settings import Settings


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        prog="epd-operator",
        description="Runs InferenceCluster objects. It uses its pod's credentials, or KUBECONFIG.",
    )
    add = flags.add_argument
    add("--version", action="version", version=f"%(prog)s {version('elasticpd')}")
    add("--namespace", required=True, help="where the operator runs and keeps its Lease")
    add("--watch-namespace", action="append", default=[], help="repeatable (default: all)")
    add("--router-image", required=True, help="the image that holds epd-proxy")
    add("--router-pull-policy", default="IfNotPresent", choices=["Always", "IfNotPresent", "Never"])
    add("--router-pull-secret", action="append", default=[], help="repeatable")
    add("--no-network-policies", action="store_true", help="make no NetworkPolicy objects")
    add("--monitoring-namespace", help="its pods may scrape engines and routers")
    add("--host", default="127.0.0.1", help="address for probes and metrics (default: %(default)s)")
    add("--port", type=int, default=8080, help="port for probes and metrics (default: %(default)s)")
    add("--log-level", default="info", choices=["debug", "info", "warning", "error"])
    return flags


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args(argv)
    # These are imported late, so that --help is quick.
    import kopf

    from epd_core.kube import CredentialsError
    from epd_operator.runtime.service import serve

    kopf.configure(log_format=kopf.LogFormat.JSON)
    # Otherwise warnings would be plain text, and kopf would drop the errors of unawaited tasks.
    logging.captureWarnings(True)
    logging.getLogger("asyncio").propagate = True
    logging.getLogger().setLevel(options.log_level.upper())
    # At INFO they write a line for every event and every poll.
    for chatty in ("kopf", "httpx") if options.log_level == "info" else ():
        logging.getLogger(chatty).setLevel(logging.WARNING)
    settings = Settings(
        router_image=options.router_image,
        namespace=options.namespace,
        watched_namespaces=tuple(options.watch_namespace),
        router_pull_policy=options.router_pull_policy,
        router_pull_secrets=tuple(options.router_pull_secret),
        network_policies=not options.no_network_policies,
        monitoring_namespace=options.monitoring_namespace,
    )
    try:
        asyncio.run(serve(settings, options.host, options.port))
    except CredentialsError as error:
        print(f"epd-operator: no Kubernetes credentials; set KUBECONFIG. {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"epd-operator: {error}", file=sys.stderr)
        return 1
    return 0
