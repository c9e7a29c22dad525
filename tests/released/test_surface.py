"""Every name that a release offered is still there."""

from pathlib import Path

import pytest

from tests.released import surface

pytestmark = pytest.mark.slow

RELEASED = {
    line for pins in Path(__file__).parent.glob("*.txt") for line in pins.read_text().splitlines()
}


@pytest.mark.parametrize("kind", surface.KINDS, ids=lambda kind: kind.__name__)
def test_no_released_name_is_gone(kind):
    pinned = {line for line in RELEASED if line.startswith(f"{kind.__name__}\t")}
    assert pinned
    assert sorted(pinned - surface.lines(kind)) == []
