"""Puts together an endpoint's router, which stands in front of clusters' routers."""

import asyncio
import logging

from epd_proxy.admin import Admin
from epd_proxy.clusters.directory import Directory
from epd_proxy.config import Config
from epd_proxy.endpoint_state import EndpointView
from epd_proxy.peers import Peers
from epd_proxy.process import Process
from epd_proxy.serving.endpoint_gateway import EndpointGateway
from epd_proxy.serving.forwarder import Forwarder
from epd_proxy.serving.tenancy import Tenancy
from epd_proxy.telemetry.clusters import ClusterMetrics
from epd_proxy.upstream.budget import ReplyBudget

logger = logging.getLogger(__name__)


class EndpointRouter(Process):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        replies = ReplyBudget(config.max_reply_bytes)
        tenancy = self._tenancy = Tenancy(config, self._metrics)
        self._peers = Peers(tenancy.accounts)
        directory = Directory(config.routes, config.route_file, replies, config.timeouts)
        metrics = ClusterMetrics(self._metrics.registry)
        forwarder = Forwarder(directory, replies, metrics, tenancy.forward_headers)
        self._directory, self._forwarder, self._parts = directory, forwarder, [forwarder]
        gateway = EndpointGateway(directory, forwarder, tenancy, self._record, self._start_trace)
        server = self._serve_data(gateway)
        view = EndpointView(directory, forwarder, server)
        self._metrics.registry.register(view)
        self._serve_admin(Admin(view.snapshot, self._metrics, self._peers))

    async def _start_background_work(self) -> None:
        if self._config.tenants and not self._config.forward_key_file:
            why = "without --forward-key-file, only their keys and limits hold"
            logger.warning("clusters will not know the tenants", extra={"why": why})
        self._spawn(self._directory.run(self._tenancy.forward_headers, self._forwarder.on_check))
        self._follow_keys_and_peers(self._tenancy, self._peers, shares_load=False)
        # The first request must not pass over a cluster that is up.
        await asyncio.gather(*(each.checked.wait() for each in self._directory.clusters.values()))
