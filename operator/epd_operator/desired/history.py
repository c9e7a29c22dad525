"""What the operator remembers of a cluster's specs, and the ControllerRevision that holds it.

Pods cannot hold this: the last pod of the revision that served may be the one to replace.
"""

from typing import Literal

from pydantic import Field, ValidationError

from epd_core import labels
from epd_core.resource import InferenceCluster, Spec
from epd_core.resource.base import Model
from epd_operator.desired.names import child_metadata
from epd_operator.manifest import Manifest
from epd_operator.reasons import Reason

KIND = "ControllerRevision"
COMPONENT = "history"


class StoredSpec(Model):
    """Everything from which a cluster's revisions are derived."""

    spec: Spec
    restart: str | None = None
    """The value of the restart annotation."""

    @classmethod
    def of(cls, cluster: InferenceCluster) -> "StoredSpec":
        return cls(spec=cluster.spec, restart=cluster.metadata.annotations.get(labels.RESTART))

    def restored(self, cluster: InferenceCluster) -> InferenceCluster:
        notes = cluster.metadata.annotations | {labels.RESTART: self.restart or ""}
        metadata = cluster.metadata.model_copy(update={"annotations": notes})
        return cluster.model_copy(update={"metadata": metadata, "spec": self.spec})


class RolloutFailure(Model):
    reason: Reason
    message: str
    recheck: str | None = None
    """Where only precheck's configuration failed, the value that the recheck annotation had."""


class History(Model):
    version: Literal[1] = 1
    accepted: StoredSpec | None = None
    """The last spec that was valid."""
    served: StoredSpec | None = None
    """The last spec whose engines served, with the later edits that restart no engine. Its precheck
    configuration is the last that a node passed."""
    served_sizes: dict[str, int] = Field(default_factory=dict)
    """The autoscaler's sizes at the last edit. Status forgets them for a pool that is removed."""
    served_gpus: int = 0
    """The GPUs for which the served spec had room when the rollout began."""
    completed_at: float | None = None
    """When the accepted spec replaced the served one, which is kept for a while longer."""
    failure: RolloutFailure | None = None
    """Why the rollout of the accepted spec was given up."""
    trouble: tuple[Reason, float] | None = Field(None, exclude=True)
    """What threatens the rollout, and since when. A restarted operator counts from the start."""


def history_content(history: History) -> Manifest:
    return history.model_dump(mode="json", exclude_none=True)


def history_object(cluster: InferenceCluster, history: History, number: int) -> Manifest:
    """Its data cannot be changed, so each new history is a new object with a higher number."""
    # The UID keeps the name apart from what a deleted cluster of the same name has left.
    suffix = f"{COMPONENT}-{cluster.metadata.uid[:5]}-{number}"
    return {
        "apiVersion": "apps/v1",
        "kind": KIND,
        "metadata": child_metadata(cluster, suffix, COMPONENT),
        "revision": number,
        "data": history_content(history),
    }


def read_history(stored: Manifest) -> History | None:
    """Returns None for a format that this release does not know."""
    try:
        return History.model_validate(stored.get("data"))
    except ValidationError:
        return None
