"""A clone works anywhere: no file is tied to one package mirror or to one machine's folders."""

import re

import pytest

from e2e.sandbox.host import REPO
from tests.packaging.files import tracked_files

pytestmark = pytest.mark.slow

# Split into labels, so that this file passes its own test.
REGISTRIES = [
    "pypi org",
    "pythonhosted org",
    "anaconda org",
    "npmjs org",
    "deb debian org",
    "docker io",
    "ghcr io",
    "quay io",
]
HOSTS = "|".join(re.escape(labels.replace(" ", ".")) for labels in REGISTRIES)
FOLDERS = r"(?<![\w./}-])/(?:work|Users|home|root/\.pyenv)/"
TIE = re.compile(f"{HOSTS}|{FOLDERS}")


@pytest.mark.parametrize(
    ("words", "joint"), [(["https://pypi", "org/simple"], "."), (["cd ", "home", "me"], "/")]
)
def test_ties_are_recognised(words, joint):
    assert TIE.search(joint.join(words))


def test_no_tracked_file_names_a_registry_or_a_machine_path():
    files = tracked_files()
    ties = [
        f"{name}:{number}: {match[0]}"
        for name in files
        for number, line in enumerate((REPO / name).read_text(errors="replace").splitlines(), 1)
        if (match := TIE.search(line))
    ]
    assert files
    assert ties == []
