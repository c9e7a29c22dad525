import os

import pytest

from e2e.sandbox import tools
from e2e.sandbox.host import REPO, run

pytestmark = pytest.mark.slow


def test_the_release_workflow_passes_actionlint():
    programs = tools.actionlint()
    checked = run(
        programs / "actionlint",
        REPO / ".github/workflows/release.yml",
        env=os.environ | {"PATH": str(programs)},
        check=False,
    )
    assert (checked.returncode, checked.stdout) == (0, "")
