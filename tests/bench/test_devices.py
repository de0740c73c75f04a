import argparse

import pytest
import torch

from packattn import devices


def test_the_default_is_the_gpu_if_there_is_one(monkeypatch):
    devices.add_argument(parser := argparse.ArgumentParser())
    default = parser.parse_args([]).device
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.resolve(default) == devices.resolve("cpu:0") == torch.device("cpu")

    current, second = [], torch.device("cuda", 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(devices, "_open", {"cuda": second}.get)
    assert [devices.resolve(default)] == current == [second]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gpu", "Expected one of"),
        ("cuda:x", "Invalid device string"),
        ("cuda:99", r"torch sees \d+ GPUs"),
        ("cuda:256", r"torch sees \d+ GPUs"),
        ("meta", "hold no data"),
        ("hpu", "hpu"),
    ],
)
def test_an_unusable_device_is_refused_in_one_line(name, reason):
    with pytest.raises(ValueError, match=rf"\A--device {name} cannot be used: .*{reason}.*\Z"):
        devices.resolve(name)
