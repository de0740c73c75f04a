from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("releases/*/surface.json"))
assert RELEASES, "pytest would skip every test here"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that record.py wrote for a release."""
    return request.param
