"""The InferenceCluster resource. The CRD and its reference page are generated from these models."""

from typing import Any, Literal

from epd_core.labels import GROUP
from epd_core.resource.base import Metadata, Model
from epd_core.resource.spec import Spec
from epd_core.resource.status import Status

VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceCluster"
PLURAL = "inferenceclusters"


class InferenceCluster(Model):
    """An OpenAI-compatible endpoint: pools of vLLM engines behind a cache-aware router."""

    api_version: Literal["elasticpd.dev/v1alpha1"]
    kind: Literal["InferenceCluster"]
    metadata: Metadata
    spec: Spec
    status: dict[str, Any] | None = None


__all__ = ["API_VERSION", "KIND", "PLURAL", "VERSION", "InferenceCluster", "Spec", "Status"]
