"""Both ways of installing give four working commands, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from e2e import local
from e2e.sandbox.host import REPO
from tests.packaging.files import tracked_files

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

COMMANDS = ("epd-operator", "epd-proxy", "epd-precheck", "epd-lab")
UV = Path(sys.executable).with_name("uv")


def call(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def _no_checkout_on_the_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tracked files as they are now, committed: a file that git lacks must be missed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in tracked_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPO / name, folder / name)
    settings = ("user.name=test", "user.email=test@example.com", "commit.gpgsign=false")
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for args in (["init"], ["add", "."], ["commit", "--no-verify", "--message=snapshot"]):
        call(*git, *args, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, so that is tested too."""
    folder = tmp_path_factory.mktemp("dist")
    call(UV, "build", "--python", sys.executable, "--out-dir", folder, cwd=repository)
    return next(folder.glob("*.whl"))


def new_environment(folder):
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    return folder / "env/bin"


def uv_install(programs, *what):
    flags = ("--python", programs / "python", "--constraint", REPO / "constraints.txt")
    call(UV, "pip", "install", *flags, *what, cwd=programs)


def assert_works(programs, capsys):
    for command in COMMANDS:
        assert version("elasticpd") in call(programs / command, "--version", cwd=programs)
    assert "PASS" in call(programs / "epd-precheck", "--only=kernel", "--kernel-min=2.6", cwd="/")
    # The operator imports most of itself only when it starts.
    operator = subprocess.run(
        [programs / "epd-operator", "--namespace=any", "--router-image=any", "--port=0"],
        env={"KUBECONFIG": str(programs / "absent")},
        cwd=programs,
        capture_output=True,
        text=True,
    )
    assert (operator.returncode, "no Kubernetes credentials" in operator.stderr) == (2, True)
    with local.Processes(programs) as processes:
        url, _ = local.serve(processes)
        local.show_hand_off(url)
    assert "KV transferred" in capsys.readouterr().out


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    expected = {
        str(Path(*name.parts[1:]))
        for name in tracked_files()
        if len(name.parts) > 2 and name.parts[1] == f"epd_{name.parts[0]}"
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_works_in_a_clean_environment(wheel, tmp_path, capsys):
    programs = new_environment(tmp_path)
    uv_install(programs, wheel)
    assert_works(programs, capsys)


def test_pip_installs_from_the_git_url(repository, tmp_path, capsys):
    programs = new_environment(tmp_path)
    # pip takes a minute over the dependencies, so uv puts them in place first.
    uv_install(programs, "--requirement", repository / "pyproject.toml")
    pip = (sys.executable, "-m", "pip", "--python", programs / "python")
    call(*pip, "install", f"git+{repository.as_uri()}", cwd=tmp_path)
    assert_works(programs, capsys)
