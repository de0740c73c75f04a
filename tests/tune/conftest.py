import pytest
import torch

from packattn.backends import gpu, triton, tuning
from tests.targets import Target


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """No tuning file but the test's own, and no tiles left behind."""
    monkeypatch.setattr(
        tuning, "user_file", lambda target: tmp_path / "own" / f"{target.name}.json"
    )
    monkeypatch.setattr(tuning, "KEPT", tmp_path / "kept")
    tuning.load.cache_clear()
    triton.use_tiles(None)
    yield
    tuning.load.cache_clear()
    triton.use_tiles(None)


@pytest.fixture
def a100(own_cache):
    with Target("cuda", "emulated", "sm_80").running():
        yield gpu.driver.describe(torch.device("cpu"))
