"""Builds what the routers of a cluster and of an endpoint share: pod, Deployment and Services."""

from epd_core import labels
from epd_core.quantities import GIB, format_bytes
from epd_core.resource import InferenceCluster
from epd_core.resource.base import seconds
from epd_operator.desired.affinity import HOSTNAME, spread
from epd_operator.desired.names import Owner, child_metadata, child_name
from epd_operator.desired.templates import apply_templates, check_router_template
from epd_operator.desired.tenants import KeyMounts, key_mounts, list_suffix, tenants_config_map
from epd_operator.manifest import Manifest, dig, merge, named
from epd_operator.settings import Settings

DATA_PORT = 8000
ADMIN_PORT = 9000
KEYS_VOLUME = "keys"
KEYS_FOLDER = "/etc/elasticpd/keys"
EXIT_S = 30
# The router's default limits on bodies, replies and logs keep it below this, whatever arrives.
MEMORY_BYTES = GIB


def component_of(owner: Owner) -> str:
    """It labels the routers, and follows the owner's name in those of their objects."""
    return labels.ROUTER if isinstance(owner, InferenceCluster) else labels.ENDPOINT_ROUTER


def service_url(namespace: str, name: str, component: str = labels.ROUTER) -> str:
    return f"http://{child_name(name, component)}.{namespace}.svc:{DATA_PORT}"


def has_keys(owner: Owner) -> bool:
    return bool(owner.spec.router.tenants or owner.spec.router.api_key_secret)


def flags(options: Manifest) -> list[str]:
    given = ((flag, value) for flag, value in options.items() if value is not None)
    return [f"--{flag}={value}" for flag, value in given if value is not False]


def objects(owner: Owner, pod_template: Manifest) -> list[Manifest]:
    metadata, router = _metadata(owner), owner.spec.router
    listing = _metadata(owner, list_suffix(router.tenants))
    return [
        *([tenants_config_map(listing, router.tenants)] if router.tenants else []),
        _service(owner, metadata),
        _peers_service(owner),
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": metadata,
            "spec": {
                "replicas": router.replicas,
                "revisionHistoryLimit": 2,
                "selector": {"matchLabels": metadata["labels"]},
                "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
                "template": pod_template,
            },
        },
    ]


def template(
    owner: Owner, settings: Settings, pod_spec: Manifest, container: Manifest, more_bytes: int = 0
) -> Manifest:
    """`pod_spec` and `container` hold what only this kind of owner's routers have."""
    own, keys, theirs = _metadata(owner)["labels"], _keys(owner), owner.spec.router.pod_template
    drain = owner.spec.rollout if isinstance(owner, InferenceCluster) else owner.spec
    args = [*_arguments(owner, keys), *container["args"]]
    if owner.spec.router.tracing:
        container = merge(container, {"env": _span_source(owner)})
    spec = {
        "containers": [merge(_container(settings, keys), container | {"args": args})],
        "volumes": [{"name": "tmp", "emptyDir": {}}, *keys.volumes],
        "imagePullSecrets": [{"name": name} for name in settings.router_pull_secrets],
        "terminationGracePeriodSeconds": seconds(drain.drain_timeout) + EXIT_S,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    pod: Manifest = {"metadata": {"labels": own, "annotations": {}}, "spec": merge(spec, pod_spec)}
    field = "spec.router.podTemplate" if isinstance(owner, InferenceCluster) else "spec.podTemplate"
    check_router_template(theirs, field)
    if _spreads_by_host(theirs):
        pod["spec"]["topologySpreadConstraints"] = [_host_spread(own)]
    pod = apply_templates(pod, {field: theirs})
    pod = _with_memory_request(pod, MEMORY_BYTES + more_bytes)
    return spread(merge(pod, {"metadata": {"labels": own}}), own)


def _metadata(owner: Owner, suffix: str = "") -> Manifest:
    return child_metadata(owner, component_of(owner) + suffix, component_of(owner))


def _keys(owner: Owner) -> KeyMounts:
    """An endpoint that asks for no key does not get the one that opens its clusters."""
    if not (isinstance(owner, InferenceCluster) or has_keys(owner)):
        return KeyMounts([], [], {})
    tenants = owner.spec.router.tenants
    keys = key_mounts(_metadata(owner, list_suffix(tenants))["name"], tenants)
    if isinstance(owner, InferenceCluster):
        # Its routers look there by themselves, and an older image would refuse the flag.
        del keys.options["forward-key-file"]
    if secret := owner.spec.router.api_key_secret:
        # A mounted Secret follows edits; a variable would need a restart.
        source = {"secretName": secret.name, "items": [{"key": secret.key, "path": "keys"}]}
        keys.volumes.append({"name": KEYS_VOLUME, "secret": source})
        keys.mounts.append({"name": KEYS_VOLUME, "mountPath": KEYS_FOLDER, "readOnly": True})
        keys.options["api-key-file"] = f"{KEYS_FOLDER}/keys"
    return keys


def _arguments(owner: Owner, keys: KeyMounts) -> list[str]:
    peers = _metadata(owner, "-peers")
    options: Manifest = {
        # The router takes this for every address of both families.
        "host": "0.0.0.0",
        "port": DATA_PORT,
        "admin-port": ADMIN_PORT,
        "peers": f"{peers['name']}.{peers['namespace']}.svc:{ADMIN_PORT}",
        **keys.options,
        "request-log": owner.spec.router.request_log and "-",
    }
    if tracing := owner.spec.router.tracing:
        options["tracing-endpoint"] = tracing.endpoint
        options["tracing-sample-ratio"] = tracing.sample_ratio
    return flags(options)


def _span_source(owner: Owner) -> list[Manifest]:
    """These tell one router's spans from another's."""
    attributes = (
        f"k8s.namespace.name={owner.metadata.namespace},"
        f"k8s.deployment.name={_metadata(owner)['name']},k8s.pod.name=$(POD_NAME)"
    )
    return [
        {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "OTEL_RESOURCE_ATTRIBUTES", "value": attributes},
    ]


def _container(settings: Settings, keys: KeyMounts) -> Manifest:
    return {
        "name": labels.ROUTER,
        "image": settings.router_image,
        "imagePullPolicy": settings.router_pull_policy,
        "command": ["epd-proxy"],
        "ports": [
            {"name": "http", "containerPort": DATA_PORT},
            {"name": "admin", "containerPort": ADMIN_PORT},
        ],
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}, *keys.mounts],
        "resources": {"requests": {"cpu": "100m"}},
        "startupProbe": _probe("/readyz", period_s=1, failures=300),
        "readinessProbe": _probe("/readyz", period_s=3, failures=3),
        "livenessProbe": _probe("/livez", period_s=10, failures=6),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _probe(path: str, period_s: int, failures: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": "admin"},
        "timeoutSeconds": 3,
        "periodSeconds": period_s,
        "failureThreshold": failures,
    }


def _spreads_by_host(template: Manifest) -> bool:
    rules = dig(template, "spec", "topologySpreadConstraints") or []
    return any(rule["topologyKey"] == HOSTNAME and "$patch" not in rule for rule in rules)


def _host_spread(own: dict[str, str]) -> Manifest:
    """Returns what a template's rule for hosts is merged over, so that it may give only a part."""
    return {
        "maxSkew": 1,
        "topologyKey": HOSTNAME,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": own},
        "matchLabelKeys": ["pod-template-hash"],
    }


def states_memory(pod: Manifest) -> bool:
    resources = named(dig(pod, "spec", "containers"), labels.ROUTER).get("resources")
    return bool(dig(resources, "requests", "memory") or dig(resources, "limits", "memory"))


def _with_memory_request(pod: Manifest, size_bytes: int) -> Manifest:
    """A template's own limit may be below ours. Kubernetes then makes the request equal to it."""
    if states_memory(pod):
        return pod
    request = {"memory": format_bytes(size_bytes)}
    container = {"name": labels.ROUTER, "resources": {"requests": request}}
    return merge(pod, {"spec": {"containers": [container]}})


def _service(owner: Owner, metadata: Manifest) -> Manifest:
    service = owner.spec.router.service
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata | {"annotations": service.annotations},
        "spec": {
            "type": service.type,
            "ipFamilyPolicy": "PreferDualStack",
            "selector": metadata["labels"],
            "ports": [{"name": "http", "port": DATA_PORT, "targetPort": "http"}],
        },
    }


def _peers_service(owner: Owner) -> Manifest:
    """Its name resolves to every router, so that they can follow each other's placements.

    It keeps to one address family, or each router would follow every other twice.
    """
    metadata = _metadata(owner, "-peers")
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata,
        "spec": {
            "clusterIP": "None",
            # A router that is draining still has requests on the engines.
            "publishNotReadyAddresses": True,
            "selector": metadata["labels"],
            "ports": [{"name": "admin", "port": ADMIN_PORT}],
        },
    }
