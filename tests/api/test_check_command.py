import os

from packattn.backends import BACKENDS
from packattn.cli import check, main


def test_a_sound_machine_passes_and_hears_why_a_backend_is_out(capsys):
    assert main(["check", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert "triton: not usable: it needs a GPU" in printed
    assert printed.count(" ok\n") == 11


def test_a_wrong_backend_fails(capsys, monkeypatch):
    honest = BACKENDS["torch"].forward
    monkeypatch.setattr(
        BACKENDS["torch"], "forward", lambda call: honest(call._replace(window_right=1))
    )
    assert main(["check", "--device", "cpu"]) == 1
    assert "FAILED: Mismatch: out" in capsys.readouterr().out


def test_a_backend_that_takes_its_process_down_leaves_the_next_one_checked(capsys, monkeypatch):
    real = check.checks_for
    monkeypatch.setattr(check, "_ISOLATED_DEVICES", ["cpu"])
    monkeypatch.setattr(BACKENDS["triton"], "why_unusable", lambda device: None)
    monkeypatch.setattr(
        check, "checks_for", lambda c: {"crash": os.abort} if c.backend == "triton" else real(c)
    )
    assert main(["check", "--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("FAILED: its process ended with signal 6") == 1
    assert printed.count(" ok\n") == 11


def test_a_named_backend_that_is_not_usable_fails():
    assert main(["check", "--device", "cpu", "--backend", "triton"]) == 1
