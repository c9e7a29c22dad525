import shutil

import pytest
from huggingface_hub import snapshot_download

from tests.router.cache.support import DATA, SMOL


@pytest.fixture(scope="session")
def smol_folder():
    return snapshot_download(SMOL, allow_patterns=["tokenizer*.json", "special_tokens_map.json"])


@pytest.fixture(scope="session")
def tools_folder(smol_folder, tmp_path_factory):
    """SmolLM2's tokenizer with a template that prints tools, which its own does not."""
    folder = tmp_path_factory.mktemp("tokenizer")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{smol_folder}/{name}", folder)
    shutil.copy(DATA / "tools.jinja", folder / "chat_template.jinja")
    return str(folder)
