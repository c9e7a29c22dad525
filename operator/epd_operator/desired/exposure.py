"""Builds the Ingress or HTTPRoute through which clients outside Kubernetes reach the routers."""

from epd_core.resource.router import HttpRoute, Ingress
from epd_operator.desired.names import Owner, child_metadata
from epd_operator.desired.router_pod import DATA_PORT, component_of
from epd_operator.manifest import Manifest

# Controllers cut a request at 15 to 60 s, and a body at 1 MB. An answer that is not streamed is
# silent for all its length, and the router has its own limits for an engine that hangs.
LONG_REQUESTS = {
    "nginx.ingress.kubernetes.io/proxy-read-timeout": "3600",
    "nginx.ingress.kubernetes.io/proxy-send-timeout": "3600",
    "nginx.ingress.kubernetes.io/proxy-body-size": "32m",
    "nginx.org/proxy-read-timeout": "3600s",
    "nginx.org/client-max-body-size": "32m",
    "haproxy.org/timeout-server": "3600s",
    "projectcontour.io/response-timeout": "3600s",
}


def exposure_objects(owner: Owner) -> list[Manifest]:
    component = component_of(owner)
    router, metadata = owner.spec.router, child_metadata(owner, component, component)
    return [
        *([_ingress(router.ingress, metadata)] if router.ingress else []),
        *([_http_route(router.http_route, metadata)] if router.http_route else []),
    ]


def _ingress(ingress: Ingress, metadata: Manifest) -> Manifest:
    backend = {"service": {"name": metadata["name"], "port": {"number": DATA_PORT}}}
    paths = [{"path": "/", "pathType": "Prefix", "backend": backend}]
    spec: Manifest = {"rules": [{"host": ingress.host, "http": {"paths": paths}}]}
    if ingress.class_name:
        spec["ingressClassName"] = ingress.class_name
    if ingress.tls_secret:
        spec["tls"] = [{"hosts": [ingress.host], "secretName": ingress.tls_secret}]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "Ingress",
        "metadata": metadata | {"annotations": LONG_REQUESTS | ingress.annotations},
        "spec": spec,
    }


def _http_route(route: HttpRoute, metadata: Manifest) -> Manifest:
    rule = {
        "backendRefs": [{"name": metadata["name"], "port": DATA_PORT}],
        # It covers the whole reply, and so would cut a stream. Zero turns it off.
        "timeouts": {"request": "0s"},
    }
    return {
        "apiVersion": "gateway.networking.k8s.io/v1",
        "kind": "HTTPRoute",
        "metadata": metadata,
        "spec": {
            "parentRefs": [route.gateway.model_dump(exclude_none=True)],
            "rules": [rule],
            **({"hostnames": route.hostnames} if route.hostnames else {}),
        },
    }
