"""Credentials for the Kubernetes API, and raw calls to it, for the operator and the router.

This is core's only I/O. It avoids the client's typed APIs, whose models take 130 MB and two
seconds to import.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import aiohttp
import yaml
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration


class CredentialsError(Exception):
    """There is neither a pod's service account nor a kubeconfig that can be used."""


def runs_in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG")


async def load_credentials() -> Configuration:
    configuration = Configuration()
    path = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")
    try:
        if runs_in_cluster():
            config.load_incluster_config(client_configuration=configuration)
        else:
            await config.load_kube_config(path, client_configuration=configuration)
    except (config.ConfigException, OSError) as error:
        raise CredentialsError(str(error)) from None
    except (yaml.YAMLError, TypeError, AttributeError, ValueError):
        # The parser's own message quotes the file, which holds credentials.
        raise CredentialsError(f"{path} is no kubeconfig") from None
    return configuration


async def send(
    client: ApiClient,
    method: str,
    path: str,
    query: Mapping[str, object],
    body: Any = None,
    content_type: str = "application/json",
) -> aiohttp.ClientResponse:
    """Returns once the reply's head has come. The caller sets the deadline, and closes it."""
    headers = {"Accept": "application/json", "Content-Type": content_type}
    await client.update_params_for_auth(headers, [], ["BearerToken"], path, method, body)
    url = f"{client.configuration.host}{path}?{urlencode(query)}"
    reply = await client.call_api(method, url, headers, body)
    response: aiohttp.ClientResponse = reply.response
    return response
