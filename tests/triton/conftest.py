import pytest


@pytest.fixture
def shrink_cache(monkeypatch):
    """Has the scheduler assume so little L2 that it treats a small pack as it would a large one."""
    from packattn.backends.triton import grids, schedule

    def shrink(tiles):
        monkeypatch.setattr(schedule, "_cache_tiles", lambda *_: tiles)
        grids.setup_for.cache_clear()

    yield shrink
    grids.setup_for.cache_clear()
