"""Finds out whether the routers' Service carries requests yet.

A router that is Ready gets no traffic until the EndpointSlice controller has listed it, and each
node's kube-proxy has then written its rules. Until that moment, connections are refused.
"""

from collections.abc import Awaitable, Callable

from epd_operator.observed.facts import ServiceState

# By default kube-proxy writes its rules at most once a second, so a request that got through on
# the operator's node says nothing of other nodes before this.
PROPAGATION_S = 2
# A NetworkPolicy may keep the operator from the Service for good, so time stands in for proof.
UNPROVEN_S = 10
NO_ENDPOINTS_S = 30


class ServiceCheck:
    """Sends requests only until the Service routes, and again after it has had no endpoint."""

    def __init__(self, answers: Callable[[], Awaitable[bool]], routed_before: bool) -> None:
        """`routed_before` comes from status, so that a new operator does not take Ready back."""
        self._answers = answers
        self._routes = routed_before
        self._seen: tuple[bool, str | None] | None = None
        self._since = 0.0

    async def state(self, has_routers: bool, service_uid: str | None, now: float) -> ServiceState:
        """`service_uid` is None unless the Service has an endpoint that is ready."""
        if (has_routers, service_uid) != self._seen:
            self._routes &= self._seen is None
            self._seen, self._since = (has_routers, service_uid), now
        waited_s = now - self._since
        if not has_routers or service_uid is None:
            is_overdue = has_routers and waited_s >= NO_ENDPOINTS_S
            return ServiceState.NO_ENDPOINTS if is_overdue else ServiceState.PENDING
        if not self._routes and waited_s >= PROPAGATION_S:
            self._routes = waited_s >= UNPROVEN_S or await self._answers()
        return ServiceState.ROUTES if self._routes else ServiceState.PENDING
