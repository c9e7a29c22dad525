"""A file as people save it gives the same tenants, or a message that names the cause."""

import pytest

from epd_core.tenants import Listed, TenantsError, parse_tenants
from epd_proxy.tenants.directory import DirectoryReader

TEXT = "tenants:\n- name: no\n  keys: [0123, sécret]\n  weight: 0.5\n  maxConcurrent:\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_and_keys_stay_text_in_any_usual_encoding(encoding):
    content = f"# Ours\n\n{TEXT}".replace("\n", "\r\n").encode(encoding)
    assert parse_tenants(content) == [Listed("no", weight=0.5, keys=("0123", "sécret"))]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "must hold `tenants:`"),
        (TEXT + "  name: other\n", "line 6 repeats a field"),
        (TEXT + "- name: no\n", "the tenant no twice"),
        (TEXT + "  tokens_per_minute: 5\n", "unknown field `tokens_per_minute`.*tokensPerMinute"),
        (TEXT + "  tokensPerMinute: 600,000\n", "tenant no: `tokensPerMinute` must be .* digits"),
        (TEXT + "  isolateCache: yes\n", "`isolateCache` must be true or false"),
        ("tenants: [{name: a, keys: 0123}]", "`keys` must be a list"),
        ("tenants: [{name: a, keys: [~]}]", "`keys` must be a list"),
        ("tenants: {a: {keys: [0123]}}", "each tenant begins with `- name:`"),
        ("tenants: [{keys: [0123]}]", "tenant number 1: it needs the field `name`"),
        (TEXT.replace("0.5", "nan"), "weight"),
        (TEXT.replace("no", "a b"), "tenant number 1: a name is"),
        (TEXT.replace("]", ""), "line 4 is not valid YAML"),
        (TEXT.replace("  keys", "\tkeys"), "line 3 has a tab"),
        (TEXT + "version: 2\n", "version"),
        pytest.param("[" * 100_000, "line 1 is not", id="deep"),
    ],
)
def test_a_mistake_is_named_and_no_key_is(text, said):
    with pytest.raises(TenantsError, match=said) as caught:
        parse_tenants(text.encode())
    assert "0123" not in str(caught.value)


def test_null_is_a_name_as_it_is_in_the_resource():
    assert parse_tenants(b"tenants: [{name: 'null', weight: null}]") == [Listed("null")]


def test_every_key_file_of_a_long_list_is_read_within_three_turns(tmp_path):
    names = [f"t{number}" for number in range(450)]
    for name in names:
        (tmp_path / name).write_text(name)
    entries = "".join(f"- {{name: {name}, keyFile: {name}}}\n" for name in names)
    (tmp_path / "list").write_text(f"tenants:\n{entries}")
    reader = DirectoryReader(None, tmp_path / "list", None)
    first = reader.read_first()
    assert list(first.holders.values()) == names
    assert reader.read() is first
    for name in names[1:]:
        (tmp_path / name).unlink()
    *_, last = (reader.read() for _ in range(3))
    assert list(last.holders.values()) == ["t0"]
    assert len(last.complaints) == 449
