"""Works out the data-parallel ranks of a pool's engines, and checks that vLLM can lay them out.

Ranks run in vLLM's internal mode: the leader's port serves them all, and a header picks one. Its
other modes refuse a model without experts, or make each pod serve apart from the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from epd_core import vllm_flags
from epd_core.labels import MAX_RANKS
from epd_core.resource.spec import Pool
from epd_operator.desired.arguments import DATA, Flags, stated_size
from epd_operator.errors import SpecError

LOCAL = "data-parallel-size-local"
BACKEND = "data-parallel-backend"
API_SERVERS = "api-server-count"
EXPERTS = "enable-expert-parallel"

_FROM_NODES = "the operator works it out from the pool's nodes"
_ROUTER_BALANCES = "the router places each request on a rank"
REFUSED_FLAGS = {
    "data-parallel-address": _FROM_NODES,
    "data-parallel-rank": _FROM_NODES,
    "data-parallel-start-rank": _FROM_NODES,
    "data-parallel-hybrid-lb": _ROUTER_BALANCES,
    "data-parallel-external-lb": _ROUTER_BALANCES,
    "data-parallel-multi-port-external-lb": _ROUTER_BALANCES,
    "enable-elastic-ep": "an engine keeps its ranks for life, and the pool's replicas scale it",
}
# vLLM would start an API server for each rank. Each one keeps every rank's metrics, and a reading
# of /metrics merges them all while it holds up one server's streams.
_FEW_API_SERVERS, _RANKS_PER_API_SERVER = 4, 4


@dataclass(frozen=True)
class Ranks:
    size: int = 1
    in_a_pod: int = 1
    """This is 1 for a rank that spans pods."""
    in_lockstep: bool = False
    """Ranks that share experts take every step together."""

    @property
    def api_servers(self) -> int:
        return max(min(self.size, _FEW_API_SERVERS), self.size // _RANKS_PER_API_SERVER)


def resolve_ranks(pool: Pool, args: Sequence[str], flags: Flags, field: str) -> Ranks:
    """`args` and `flags` are the engine's and the pool's together."""
    by_flag = stated_size(flags, DATA, field)
    size = pool.data_parallel or by_flag or 1
    if by_flag not in (None, size):
        problem = f"{size} contradicts --{DATA}={by_flag}; leave one out"
        raise SpecError(f"{field}.dataParallel", problem)
    if size == 1:
        return Ranks()
    switches = vllm_flags.split(args)[1]
    ranks = Ranks(size, max(size // pool.nodes, 1), vllm_flags.is_on(switches, EXPERTS))
    _check_nodes(ranks, pool.nodes, f"{field}.nodes")
    if refusal := _flag_problem(ranks, flags, switches, pool.nodes):
        raise SpecError(f"{field}.args", refusal)
    return ranks


def _check_nodes(ranks: Ranks, nodes: int, field: str) -> None:
    if ranks.size % nodes and nodes % ranks.size:
        problem = f"{ranks.size} data-parallel ranks cannot be spread evenly over {nodes} nodes"
        raise SpecError(field, problem)
    # Without experts each rank is a world of its own, yet all would meet at the leader's address.
    if nodes > ranks.size and not ranks.in_lockstep:
        instead = "add that, or use more replicas with one rank each"
        raise SpecError(field, f"a rank can span nodes only with --{EXPERTS}; {instead}")


def _flag_problem(
    ranks: Ranks, flags: Flags, switches: Sequence[vllm_flags.Flag], nodes: int
) -> str | None:
    if ranks.size > MAX_RANKS:
        return f"--{DATA} can be at most {MAX_RANKS}, not {ranks.size}"
    for name, why in REFUSED_FLAGS.items():
        if vllm_flags.is_on(switches, name):
            return f"leave --{name} out: {why}"
    if flags.get(BACKEND, "mp") != "mp":
        return f"leave --{BACKEND} out: the pool's nodes spread the ranks, without Ray"
    if flags.get(LOCAL, str(ranks.in_a_pod)) != str(ranks.in_a_pod):
        return (
            f"--{LOCAL}={flags[LOCAL]} contradicts {ranks.size} ranks with nodes: {nodes}; "
            "set the pool's nodes, and leave the flag out"
        )
    return None
