import asyncio
import json
from pathlib import Path

import msgspec

from epd_proxy.prompt.blocks import BLOCK_TOKENS, chain, pack, root_hash
from epd_proxy.scheduler.prefix_index import Prompt

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parent / "data"
CAPTURES = Path(__file__).parents[2] / "fixtures" / "vllm"


def capture(name):
    return json.loads((CAPTURES / name).read_text())


def fields(body):
    return msgspec.json.decode(json.dumps(body), type=dict[str, msgspec.Raw])


def prompt_of(token_ids, adapter=None, salt=None):
    token_ids = list(token_ids)
    return Prompt(len(token_ids), chain(root_hash(adapter, salt), pack(token_ids)), BLOCK_TOKENS)


def stored(handles, token_ids, parent=None, **more):
    token_ids = list(token_ids)
    return {
        "type": "BlockStored",
        "block_hashes": handles,
        "parent_block_hash": parent,
        "token_ids": token_ids,
        "block_size": len(token_ids) // len(handles),
        "lora_id": None,
        "medium": "GPU",
        **more,
    }


def removed(*handles, **more):
    return {"type": "BlockRemoved", "block_hashes": handles, "medium": "GPU", **more}


def batch(*events):
    return msgspec.msgpack.encode([0.0, events, 0])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
