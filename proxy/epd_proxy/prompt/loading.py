"""Reads a tokenizer and its chat template from a file, a folder or the Hugging Face Hub."""

import asyncio
import json
import threading
from concurrent.futures import Future
from pathlib import Path

from tokenizers import Tokenizer, set_max_threads

from epd_proxy.prompt.chat import Json
from epd_proxy.prompt.encoder import Encoder
from epd_proxy.prompt.model import ModelTokenizer
from epd_proxy.prompt.template import ChatTemplate

_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
]
_SAMPLE_CHAT = {
    "messages": [{"role": role, "content": "text"} for role in ("user", "assistant") * 2]
}


async def load_in_background(source: str, revision: str | None) -> ModelTokenizer:
    """Use a daemon thread, so that a download that hangs cannot keep the process from ending."""
    future: Future[ModelTokenizer] = Future()

    def load() -> None:
        try:
            future.set_result(load_tokenizer(source, revision))
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=load, name="tokenizer-load", daemon=True).start()
    return await asyncio.wrap_future(future)


def load_tokenizer(source: str, revision: str | None = None) -> ModelTokenizer:
    """This blocks on the disk or the network. The template lies beside `tokenizer.json`."""
    file = _locate(source, revision)
    set_max_threads(1)  # A pool sized to the node's cores would only meet the pod's CPU limit.
    tokenizer = Tokenizer.from_str(_read(file)).compile()
    template = _load_template(file.parent)
    if template is None:
        return ModelTokenizer(Encoder(tokenizer), None, content_as_parts=False)
    as_parts = template.loops_over_content
    encoder = Encoder(tokenizer, template.render(_SAMPLE_CHAT, as_parts))
    return ModelTokenizer(encoder, template, as_parts)


def _locate(source: str, revision: str | None) -> Path:
    path = Path(source)
    if path.is_file():
        return path
    if not path.is_dir():
        if source.startswith(("/", ".")) or source.endswith(".json"):
            raise FileNotFoundError(f"{source} does not exist")
        # The hub's client is slow to import, and a local tokenizer does not need it.
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        path = Path(snapshot_download(source, revision=revision, allow_patterns=_FILES))
    if not (path / "tokenizer.json").is_file():
        raise FileNotFoundError(f"{source} has no tokenizer.json")
    return path / "tokenizer.json"


def _load_template(folder: Path) -> ChatTemplate | None:
    config = _read_json(folder / "special_tokens_map.json")
    config |= _read_json(folder / "tokenizer_config.json")
    config |= _read_json(folder / "chat_template.json")
    given = config.get("chat_template") or []
    sources = (
        {"default": given} if isinstance(given, str) else {t["name"]: t["template"] for t in given}
    )
    if (default := folder / "chat_template.jinja").is_file():
        files = folder.glob("additional_chat_templates/*.jinja")
        sources = {"default": _read(default), **{file.stem: _read(file) for file in files}}
    if not sources.get("default"):
        return None
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        config |= extra
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    for_tools = sources.get("tool_use")
    tool_use = ChatTemplate(for_tools, special_tokens) if for_tools else None
    return ChatTemplate(sources["default"], special_tokens, tool_use)


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8-sig")


def _read_json(file: Path) -> Json:
    try:
        return dict(json.loads(_read(file))) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file.name} is not a JSON object: {error}") from None
