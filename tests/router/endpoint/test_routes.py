"""The flags and the file that give an endpoint its routes."""

import pytest

from epd_core.endpoint_state import ModelRoute
from epd_proxy.cli import read_config
from epd_proxy.clusters.routes import parse_route_file
from epd_proxy.errors import UsageError

FILE = "routes:\n- {model: 7, url: 'http://a:1/v1', weight: 10}\n"


def test_a_route_has_a_name_and_one_spelling():
    flags = ["--route=org/m=a:1/v1", "--route=org/m=http://[::1]:2,weight=0,name=b,served-name=x"]
    assert read_config(flags).routes == (
        ModelRoute("org/m", "http://a:1", 1, "a:1"),
        ModelRoute("org/m", "http://[::1]:2", 0, "b", "x"),
    )


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--route=http://a:1,weight=2", "write MODEL=URL"),
        ("--route=m=https://a", "must look like http://HOST:PORT"),
        ("--route=m=a:1,wieght=2", "only weight=N"),
        ("--route=m=a:1,weight=-1", "weight"),
        ("--route=m=a:1,weight=0.5", "`weight` must be a whole number"),
        ("--route=m=a:1,weight=0 --route=m=b:1,weight=0 --route=n=a:1", "every weight of m is 0"),
        ("--route=m=a:1 --route=m=http://a:1/", "twice"),
        ("--route=m=a:1,name=x --route=n=b:1,name=x", "both named x"),
        ("--route=m=a:1,name=é", "goes in a header"),
        ("--route=m=a:1 --model=m", "--model has no use with --route"),
        ("--route=m=a:1 --ttft=1s", "--ttft has no use with --route"),
        ("--route=m=a:1 --queue-timeout=5", "--queue-timeout has no use with --route"),
        ("--engine=combined=a:1", "--model"),
    ],
)
def test_a_mistake_is_named(flags, said):
    with pytest.raises(UsageError, match=said):
        read_config(flags.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_means_what_it_shows_however_it_was_saved(encoding):
    content = FILE.replace("\n", "\r\n\r\n").encode(encoding)
    assert parse_route_file("f", content) == (ModelRoute("7", "http://a:1", 10, "a:1"),)


def test_null_is_no_name_unless_it_is_quoted():
    content = b"routes: [{model: 'null', url: 'a:1', name: ~, servedName: null}]"
    assert parse_route_file("f", content) == (ModelRoute("null", "http://a:1", 1, "a:1"),)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "must hold `routes:`"),
        ("routes: [a:1]", "route 1: it must hold `model:`"),
        (FILE.replace("10", "10%"), "route 1: `weight` must be a whole number"),
        (FILE.replace("10", "~"), "route 1: `weight` must be a whole number"),
        ("routes: []", "has no route"),
        (FILE + "version: 2", "version 2"),
        (FILE.replace("weight", "wieght"), "wieght.*servedName"),
        (FILE.replace("10", "1, weight: 2"), "line 2"),
        (FILE[:-5], "not valid YAML"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(text, said):
    with pytest.raises(UsageError, match=said):
        parse_route_file("f", text.encode())
