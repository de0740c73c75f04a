import sys

from bench import gpu_report
from bench.gpu_report import RESULT, Stage
from packattn.bench import results


def python(program, *arguments):
    return Stage([sys.executable, "-uc", program, *arguments])


def test_a_report_survives_hangs_and_failures_and_grows_over_runs(tmp_path, monkeypatch):
    stages = {
        "hangs": python("import time; print('launched'); time.sleep(600)"),
        "fails": python("raise SystemExit('wrong answer')"),
        "is missing": Stage(["no-such-program"]),
        "works": python("import sys; open(sys.argv[1], 'w').write('[7]')", RESULT),
    }
    monkeypatch.setattr(gpu_report, "plan", lambda arch: stages)
    monkeypatch.setattr(results, "_commit", lambda: "abc")
    path = tmp_path / "report.json"
    assert gpu_report.main(["--output", str(path), "--limit", "2", "--stages", "hangs"]) == 1
    assert gpu_report.main(["--output", str(path), "--stages", "fails", "is missing"]) == 1
    assert gpu_report.main(["--output", str(path), "--stages", "works"]) == 0
    found = results.read(path)["stages"]
    assert [stage["status"] for stage in found.values()] == ["timed out", "failed", "failed", "ok"]
    assert "wrong answer" in found["fails"]["output"]
    assert found["works"]["result"] == [7]

    monkeypatch.setattr(results, "_commit", lambda: "def")
    gpu_report.main(["--output", str(path), "--stages", "works"])
    assert list(results.read(path)["stages"]) == ["works"]


def test_a_stage_whose_tests_all_skip_has_not_passed(tmp_path):
    path = tmp_path / "test_two.py"
    path.write_text("import pytest\ndef test_runs(): pass\ndef test_skips(): pytest.skip()\n")
    command = [sys.executable, "-m", "pytest", "-q", str(path), "-k"]
    for chosen, status in ("skips", "skipped"), ("test", "ok"):
        stage = Stage([*command, chosen], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
        assert gpu_report.run_stage(stage, 120)["status"] == status


def test_the_plan_for_a_gpu_has_the_stages_of_the_rehearsal():
    assert gpu_report.plan("sm_90").keys() == gpu_report.plan(None).keys()
