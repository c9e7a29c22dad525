"""The bodies of a hand-off's two legs, for each connector."""

import uuid
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec import Raw

from epd_proxy.api import bodies, events
from epd_proxy.api.routes import MESSAGES, RESPONSES, Route

# vLLM answers 400 to the first two on a one-token request that is not streamed.
_NOT_FOR_PREFILL = ("stream_options", "min_tokens")
_STOP_CONDITIONS = ("stop", "stop_token_ids", "stop_sequences")
_NIXL_PREFILL_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


class MooncakePeer(NamedTuple):
    """A decode engine uses these to find the prefill engine."""

    bootstrap_url: str
    engine_id: str
    data_parallel_rank: str


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: dict[str, Raw] | None = None


class _Worker(msgspec.Struct):
    engine_id: str


class NixlHandoff:
    headers = b""

    def prefill_body(self, route: Route, fields: Mapping[str, object]) -> bytes:
        leg = _one_token(route, fields, without=_NOT_FOR_PREFILL)
        return _encode(leg, _NIXL_PREFILL_PARAMS)

    def decode_body(self, fields: Mapping[str, object], prefill_reply: bytes) -> bytes | None:
        """Passes on the engine's parameters unread, or returns None if it kept no KV."""
        try:
            params = msgspec.json.decode(prefill_reply, type=_PrefillReply).kv_transfer_params
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        return _encode(fields, params) if params else None


class MooncakeHandoff:
    def __init__(self, peer: MooncakePeer, names_rank: bool = True) -> None:
        """A connection that is to one rank names it already."""
        rank = b"x-data-parallel-rank: %b\r\n" % peer.data_parallel_rank.encode()
        self.headers = rank if names_rank else b""
        self._peer = peer
        self._transfer_id = f"xfer-{uuid.uuid4()}"

    def prefill_body(self, route: Route, fields: Mapping[str, object]) -> bytes:
        # The prefill engine keeps its blocks only if it stops for length.
        leg = _one_token(route, fields, without=_NOT_FOR_PREFILL + _STOP_CONDITIONS)
        # Messages has no `ignore_eos`, and Responses no `min_tokens`.
        leg |= {"min_tokens": 1} if route is MESSAGES else {"ignore_eos": True}
        return _encode(leg, self._params(prefill=True))

    def decode_body(self, fields: Mapping[str, object], prefill_reply: bytes) -> bytes | None:
        params = self._params(prefill=False)
        params["remote_engine_id"] = self._peer.engine_id
        params["remote_bootstrap_addr"] = self._peer.bootstrap_url
        # Without this, which NIXL adds by itself, vLLM reports all that it pulled as cached.
        params["remote_prefill_cached_tokens"] = events.read_usage(prefill_reply).cached_tokens or 0
        return _encode(fields, params)

    def _params(self, prefill: bool) -> dict[str, object]:
        return {
            "do_remote_decode": prefill,
            "do_remote_prefill": not prefill,
            "transfer_id": self._transfer_id,
        }


Handoff = NixlHandoff | MooncakeHandoff


def read_mooncake_peers(bootstrap_url: str, query_reply: bytes) -> list[MooncakePeer]:
    """Returns one for each data-parallel rank, or none if this is no bootstrap server's reply."""
    try:
        workers = msgspec.json.decode(query_reply, type=dict[int, _Worker])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
    return [MooncakePeer(bootstrap_url, w.engine_id, str(rank)) for rank, w in workers.items()]


def _encode(fields: Mapping[str, object], params: Mapping[str, object]) -> bytes:
    """A continuation has its prompt's ids among the parameters, and both legs need them."""
    own = fields.get("kv_transfer_params")
    merged = {**params, **own} if isinstance(own, dict) else params
    return bodies.encode({**fields, "kv_transfer_params": merged})


def _one_token(
    route: Route, fields: Mapping[str, object], without: tuple[str, ...]
) -> dict[str, object]:
    assert route.limit_field
    leg = {name: value for name, value in fields.items() if name not in without}
    leg["stream"] = False
    leg[route.limit_field] = 1
    for name in ("max_tokens", "max_completion_tokens"):
        if name in leg:
            leg[name] = 1
    if route is RESPONSES:
        leg["store"] = False
    return leg
