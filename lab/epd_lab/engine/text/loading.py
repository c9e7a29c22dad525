"""Finds the tokenizer and the chat template. Only `--tokenizer HUB_ID` reaches the network."""

import json
import os
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from epd_lab.engine.options.config import Config
from epd_lab.engine.text.template import CHATML, ChatTemplate
from epd_lab.engine.text.tokenizer import ModelTokenizer, Tokenizer, WordTokenizer
from epd_lab.errors import InputError
from epd_lab.textfile import read_text

DOWNLOAD_TIMEOUT_S = 60
TOKENIZER, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"


def load_tokenizer(config: Config) -> tuple[Tokenizer, ChatTemplate]:
    path = _tokenizer_file(config)
    settings = _settings(path.with_name(SETTINGS)) if path else {}
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    source = settings.get("chat_template", CHATML)
    if isinstance(source, list):
        source = next((each["template"] for each in source if each["name"] == "default"), CHATML)
    if path and path.with_name(TEMPLATE).exists():
        source = read_text(path.with_name(TEMPLATE))
    if config.flags.chat_template:
        source = _given_template(config.flags.chat_template)
    variables = special_tokens | (config.flags.default_chat_template_kwargs or {})
    eos_token = special_tokens.get("eos_token", "")
    tokenizer = ModelTokenizer(path, eos_token) if path else WordTokenizer()
    return tokenizer, ChatTemplate(source, variables)


def _tokenizer_file(config: Config) -> Path | None:
    source = config.flags.tokenizer
    if source is None:
        path = Path(config.model, TOKENIZER)
        return path if os.path.isfile(path) else None
    if os.path.isfile(source):
        return Path(source)
    if os.path.isdir(source):
        return Path(source, TOKENIZER)
    return _download(source, config.flags.tokenizer_revision or config.flags.revision) / TOKENIZER


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    folder: Future[str] = Future()

    def fetch() -> None:
        try:
            files = [TOKENIZER, SETTINGS, TEMPLATE]
            folder.set_result(
                snapshot_download(repository, revision=revision, allow_patterns=files)
            )
        except Exception as error:
            folder.set_exception(error)

    # A download cannot be cancelled, so a daemon thread lets the process exit without it.
    threading.Thread(target=fetch, daemon=True).start()
    try:
        return Path(folder.result(DOWNLOAD_TIMEOUT_S))
    except Exception as error:
        cause = str(error) or f"no answer in {DOWNLOAD_TIMEOUT_S} s"
        raise InputError(
            f"--tokenizer {repository} is no local path, and could not be downloaded: {cause}"
        ) from None


def _settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def _given_template(file_or_text: str) -> str:
    is_text = "{" in file_or_text and not os.path.exists(file_or_text)
    return file_or_text if is_text else read_text(Path(file_or_text))
