"""Every address that the router dials, gives to an engine or listens on may be an IPv6 one."""

from tests.support.rig import long_chat, name, needs_ipv6

pytestmark = needs_ipv6


async def test_a_mooncake_hand_off_names_its_bootstrap_server_in_brackets(rig):
    prefill, decode = await rig.scripted(host="::1"), await rig.scripted(host="::1")
    prefill.bootstrap_port, prefill.pages["/query"] = prefill.port, {"0": {"engine_id": "p"}}
    router = await rig.router("--connector=mooncake", prefill=prefill, decode=decode)
    assert (await router.post(long_chat(stream=True))).is_whole_stream
    (call,) = decode.calls
    assert call.params["remote_bootstrap_addr"] == f"http://[::1]:{prefill.port}"
    assert call.request.headers["host"] == name(decode) == f"[::1]:{decode.port}"


async def test_a_peer_is_followed_through_its_admin_port(rig):
    engine = await rig.scripted(host="::1")
    other = await rig.router("--ttft=2s", "--host=::1", combined=engine, wait=False)
    port = other.admin_url.rpartition(":")[2]

    router = await rig.router("--ttft=2s", f"--peers=[::1]:{port}", combined=engine)
    await router.until_state(peers=1)
    assert (await router.call("GET", f"http://[::1]:{port}/livez")).status == 200
