import json

import pytest

from packattn.cli import main


@pytest.fixture
def report(capsys):
    def run(*arguments, capacity=8):
        status = main(["pack", *arguments, "--capacity", str(capacity), "--json", "--quiet"])
        captured = capsys.readouterr()
        return json.loads(captured.out) if status == 0 else captured.err

    return run
