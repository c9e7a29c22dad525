import asyncio

import pytest

from tests.engine.support import ENDLESS, complete, get, open_stream, until, until_free

pytestmark = pytest.mark.slow

PROMPT = list(range(100))
BYTES_PER_BLOCK = 16 * 96 * 1024


class Pair:
    """Two engines, and the legs of a hand-off as a router would send them."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self.params = {
            "do_remote_prefill": True,
            "transfer_id": "t",
            "remote_engine_id": prefill.server.config.transfer.engine_id,
            "remote_bootstrap_addr": f"http://127.0.0.1:{prefill.bootstrap_port}",
        }

    async def prefill_leg(self, prompt=PROMPT, **fields):
        params = {"do_remote_decode": True, "transfer_id": "t"}
        reply = await complete(
            self.prefill, prompt, max_tokens=1, kv_transfer_params=params, **fields
        )
        self.params = reply.json["kv_transfer_params"] or self.params

    async def decode_leg(self, **fields):
        return await complete(self.decode, PROMPT, **{"kv_transfer_params": self.params} | fields)

    def leased(self):
        return self.prefill.metric("vllm:kv_cache_usage_perc") > 0


@pytest.fixture
def pair(start):
    async def start_pair(connector, prefill=(), decode=(), **options):
        return Pair(
            await start(*prefill, kv_role="kv_producer", connector=connector, **options),
            await start(*decode, kv_role="kv_consumer", connector=connector, **options),
        )

    return start_pair


each_connector = pytest.mark.parametrize("connector", ["nixl", "mooncake"])


@each_connector
async def test_only_the_blocks_that_the_decode_engine_lacks_are_moved(pair, connector):
    engines = await pair(connector)
    await complete(engines.decode, PROMPT[:40])
    await engines.prefill_leg()
    assert engines.leased()
    split = (await engines.decode_leg()).text
    assert not engines.leased()
    assert split == (await complete(engines.prefill, PROMPT)).text
    counting = engines.decode if connector == "nixl" else engines.prefill
    assert counting.metric(f"vllm:{connector}_bytes_transferred_sum") == 5 * BYTES_PER_BLOCK


@each_connector
async def test_the_kv_of_another_prompt_silently_gives_another_answer(pair, connector):
    engines = await pair(connector)
    await engines.prefill_leg(PROMPT[::-1])
    assert (await engines.decode_leg()).text != (await complete(engines.prefill, PROMPT)).text


@each_connector
async def test_a_rejected_decode_leg_frees_the_lease(pair, connector):
    engines = await pair(connector)
    await engines.prefill_leg()
    assert (await engines.decode_leg(min_tokens=99)).status == 400
    await until_free(engines.prefill)
    assert engines.prefill.metric(f"vllm:{connector}_num_kv_expired_reqs_total") == 0


@each_connector
async def test_the_wrong_engine_id_fails_the_read(pair, connector):
    engines = await pair(connector)
    await engines.prefill_leg()
    engines.params["remote_engine_id"] = "before-a-restart"
    assert (await engines.decode_leg()).status == 500
    assert engines.leased()


async def test_a_decode_leg_that_waits_for_a_slot_keeps_the_lease_alive(pair):
    lease = {"kv_connector_extra_config": {"kv_lease_duration": 2}}
    engines = await pair("nixl", decode=["--max-num-seqs=1", "--sim-time-scale=1"], transfer=lease)
    async with open_stream(engines.decode, **ENDLESS) as stream:
        await stream.readline()
        await engines.prefill_leg()
        waiting = asyncio.create_task(engines.decode_leg(max_tokens=1))
        await asyncio.sleep(2.3)
    assert (await waiting).status == 200


@pytest.mark.parametrize(("enforce", "status"), [(True, 500), (False, 200)])
async def test_nixl_engines_with_different_dtypes_cannot_pair(pair, enforce, status):
    transfer = {"kv_connector_extra_config": {"enforce_handshake_compat": enforce}}
    engines = await pair("nixl", decode=["--dtype=float16"], transfer=transfer)
    await engines.prefill_leg()
    assert (await engines.decode_leg()).status == status
    assert engines.decode.metric("vllm:nixl_num_failed_transfers_total") == enforce


async def test_nixl_reports_the_prefill_engines_cache_hit(pair):
    engines = await pair("nixl")
    await complete(engines.prefill, PROMPT[:50])
    await engines.prefill_leg()
    assert (await engines.decode_leg()).cached_tokens == 48


async def test_nixl_leaves_the_blocks_of_further_choices_on_lease(pair):
    engines = await pair("nixl")
    await engines.prefill_leg(n=2)
    assert (await engines.decode_leg()).status == 200
    assert engines.leased()


async def test_parameters_inside_vllm_xargs_kill_the_engine_too(start):
    engine = await start(kv_role="kv_both")
    reply = await complete(engine, vllm_xargs={"kv_transfer_params": {"do_remote_prefill": True}})
    assert (reply.status, engine.server.engine.dead.is_set()) == (500, True)


async def test_a_mooncake_decode_leg_may_come_first(pair):
    engines = await pair("mooncake")
    decoding = asyncio.create_task(engines.decode_leg())
    await until(lambda: engines.decode.server.engine.scheduler.loading)
    await engines.prefill_leg()
    assert (await decoding).status == 200


@pytest.mark.parametrize("ignore_eos", [False, True])
async def test_mooncake_drops_a_prefill_that_ends_with_eos(pair, ignore_eos):
    engines = await pair("mooncake", prefill=["--sim-stop-after=1"])
    await engines.prefill_leg(ignore_eos=ignore_eos)
    assert engines.leased() == ignore_eos


async def test_a_prefill_leg_kills_a_mooncake_consumer(pair):
    engines = await pair("mooncake")
    reply = await complete(engines.decode, kv_transfer_params={"do_remote_decode": True})
    assert (reply.status, engines.decode.server.engine.dead.is_set()) == (500, True)


@pytest.mark.parametrize("race", [False, True])
async def test_an_abort_during_a_pull_crashes_the_engine_only_on_request(pair, race):
    engines = await pair("mooncake", decode=[f"--sim-crash-on-abort={race}"])
    decode = engines.decode.server.engine
    async with open_stream(engines.decode, prompt=PROMPT, kv_transfer_params=engines.params):
        await until(lambda: decode.scheduler.loading)
    await until(lambda: not decode.live)
    await engines.prefill_leg()
    await until(lambda: decode.dead.is_set() or decode.scheduler.pool.usage == 0)
    assert decode.dead.is_set() == race


async def test_a_draining_prefill_engine_stays_until_its_kv_is_read(pair):
    engines = await pair("nixl", prefill=["--shutdown-timeout=60"])
    await engines.prefill_leg()
    engines.prefill.server.terminate()
    await asyncio.sleep(0.1)
    assert (await get(engines.prefill, "/health")).status == 200
    assert (await engines.decode_leg()).status == 200
