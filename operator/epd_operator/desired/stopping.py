"""The hooks that run before an engine's pod gets SIGTERM, so that its requests can finish."""

from epd_operator.desired.data_parallel import API_SERVERS
from epd_operator.desired.engine_command import POD_PORTS
from epd_operator.desired.pools import ResolvedPool
from epd_operator.manifest import Manifest

# Routers need this time to see that a pod is terminating, before vLLM starts to refuse requests.
PRE_STOP_S = 5

# With several API servers, vLLM does not drain: on SIGTERM its open requests hang.
AWAIT_IDLE = r"""
import http.client, re, sys, time
port, quiet_s, limit_s = map(int, sys.argv[1:])
began_at = busy_at = time.monotonic()
try:
    while time.monotonic() < min(busy_at, began_at + limit_s) + quiet_s:
        time.sleep(1)
        engine = http.client.HTTPConnection("localhost", port, timeout=30)
        engine.request("GET", "/metrics")
        page = engine.getresponse().read()
        if any(map(float, re.findall(rb"\nvllm:num_requests_(?:running|waiting){.*} (\S+)", page))):
            busy_at = time.monotonic()
except (OSError, http.client.HTTPException):
    pass
"""

# A follower exits at once on SIGTERM, which would cut the streams that its leader is finishing.
OUTLIVE_LEADER = """\
import socket, sys, time
try:
    leader = socket.getaddrinfo(sys.argv[1], sys.argv[2])[0][4][:2]
    while True:
        socket.create_connection(leader, 10).close()
        time.sleep(1)
except OSError:
    pass
"""


def server_pre_stop(pool: ResolvedPool, drain_s: int) -> Manifest:
    if pool.flags.get(API_SERVERS, str(pool.ranks.api_servers)) == "1":
        return {"sleep": {"seconds": PRE_STOP_S}}
    return _script(AWAIT_IDLE, POD_PORTS.http, PRE_STOP_S, drain_s)


def follower_pre_stop(leader_address: str) -> Manifest:
    return _script(OUTLIVE_LEADER, leader_address, POD_PORTS.http)


def _script(source: str, *arguments: object) -> Manifest:
    return {"exec": {"command": ["python3", "-c", source, *map(str, arguments)]}}
