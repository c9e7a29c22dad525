import pytest

from tests.contract.stack import running_stack, tools_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return tools_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module", params=["nixl", "mooncake"])
def connector(request):
    return request.param


@pytest.fixture(scope="module")
def stack(connector, tokenizer):
    with running_stack(connector, tokenizer) as running:
        yield running
