"""What the download Job runs, against a stand-in for the hub."""

import os
import subprocess
import sys

import pytest

from e2e.sandbox.host import free_port, wait_for
from tests.support import hub as stand_in
from tests.support.engines import killed_at_exit
from tests.support.hub import COMMIT, FILES, FIRST_SHARD, LAST_SHARD, MODEL, TOKEN, UNUSED, Hub

pytestmark = pytest.mark.slow

# The hub's client reads its variables when it is imported, so each download is a process.
FETCH = """
import pathlib, sys
from epd_operator.desired.model_files import Source
from epd_operator.download.fetching import DownloadError, fetch
try:
    source = Source("spec.model", sys.argv[2], sys.argv[3] or None)
    fetch(source, pathlib.Path(sys.argv[1]), with_shards=bool(sys.argv[4]))
except DownloadError as error:
    sys.exit(f"{error.problem.reason}: {error}")
"""
WANTED = {name: content for name, content in FILES.items() if name not in UNUSED}


class Volume:
    def __init__(self, folder, hub):
        self.folder, self.hub, self.link = folder, hub, folder / "links" / "model"

    def command(self, name=MODEL, revision="", token="", online=True, with_shards=""):
        endpoint = self.hub.url if online else f"http://127.0.0.1:{free_port()}"
        env = {"HF_HOME": str(self.folder), "HF_ENDPOINT": endpoint, "HF_TOKEN": token}
        argv = [sys.executable, "-c", FETCH, self.link, name, revision, with_shards]
        return argv, env | {"PATH": os.environ["PATH"]}

    def fetch(self, **asked):
        """None, or the reason for the failure."""
        argv, env = self.command(**asked)
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
        return done.stderr.splitlines()[-1] if done.returncode else None

    def files(self):
        found = (path for path in self.link.rglob("*") if path.is_file())
        return {str(file.relative_to(self.link)): file.read_bytes() for file in found}

    def kill_a_download(self):
        self.hub.fault = "stall"
        argv, env = self.command()
        with killed_at_exit(argv, env=env):
            wait_for(lambda: len(list(self.folder.glob("hub/*/snapshots/*/*"))) == 3, "three files")
            wait_for(lambda: any(self.folder.rglob("*.incomplete")), "a part of the fourth")
            wait_for(lambda: self.hub.fault is None, "the stall")


@pytest.fixture
def volume(tmp_path):
    with Hub() as hub:
        stand_in.serve_in_background(hub)
        yield Volume(tmp_path, hub)
        hub.shutdown()


def test_a_model_is_downloaded_once_without_its_second_format_and_then_needs_no_hub(volume):
    assert volume.fetch(name=stand_in.PRIVATE, revision=COMMIT, token=TOKEN) is None
    assert volume.files() == WANTED
    assert volume.fetch(name=stand_in.PRIVATE, revision=COMMIT, online=False) is None
    assert sorted(volume.hub.downloads) == [(name, 0) for name in sorted(WANTED)]


def test_shards_beside_mistral_s_weights_come_only_once_an_engine_needs_them(volume):
    volume.hub.files = both = WANTED | {"consolidated.safetensors": b"the same weights again"}
    assert volume.fetch() is None
    assert both.keys() - volume.files().keys() == {FIRST_SHARD, LAST_SHARD}
    assert volume.fetch(with_shards="yes", online=False).startswith("DownloadFailed: ")
    assert volume.fetch(with_shards="yes") is None
    assert volume.files() == both
    assert sorted(volume.hub.downloads) == [(name, 0) for name in sorted(both)]


def test_a_dropped_connection_goes_on_where_it_stopped(volume):
    volume.hub.fault = "drop"
    assert volume.fetch() is None
    assert volume.files() == WANTED
    first, second = (start for name, start in volume.hub.downloads if name == LAST_SHARD)
    assert first == 0 < second


def test_a_killed_download_is_never_taken_for_whole_and_keeps_its_finished_files(volume):
    volume.kill_a_download()
    assert volume.fetch(online=False).startswith("DownloadFailed: ")
    assert not volume.link.exists()
    assert volume.fetch() is None
    assert volume.files() == WANTED
    assert volume.hub.downloads.count((FIRST_SHARD, 0)) == 1
    assert list(volume.folder.rglob("*.incomplete")) == []


def test_a_model_that_someone_else_put_in_the_cache_works_with_no_hub(volume):
    argv, env = volume.command()
    script = f"import huggingface_hub as hub; hub.snapshot_download({MODEL!r})"
    subprocess.run([argv[0], "-c", script], env=env, check=True)
    assert volume.fetch(online=False) is None
    assert volume.files() == FILES


@pytest.mark.parametrize(
    ("asked", "reason", "said"),
    [
        ({"name": "org/typo"}, "ModelNotFound", "has no org/typo"),
        ({"name": "org/typo", "token": TOKEN}, "ModelNotFound", "has no org/typo"),
        ({"name": stand_in.PRIVATE}, "ModelNotFound", "or it is private"),
        ({"revision": "v9"}, "ModelNotFound", "spec.model.revision"),
        ({"name": "/models/absent"}, "ModelNotFound", "The cache volume has no /models/absent"),
        ({"token": "hf_wrong"}, "ModelAccessDenied", "refuses the token"),
        ({"name": stand_in.GATED}, "ModelAccessDenied", "is gated"),
    ],
)
def test_a_wrong_name_or_token_is_named(volume, asked, reason, said):
    failure = volume.fetch(**asked)
    assert failure.startswith(f"{reason}: ")
    assert said in failure
    assert not volume.link.exists()
