import json
import platform
from pathlib import Path

import pytest

from onnxruntime_ep_opencl.cli import report
from onnxruntime_ep_opencl.device import devices


@pytest.mark.slow
def test_a_report_holds_the_device_its_tests_and_timings_and_nothing_personal(command, device, monkeypatch):
    monkeypatch.setattr(report, "_SECONDS", 0)
    monkeypatch.setattr(report, "_CASES", {"depthwise": report._CASES["depthwise"]})
    assert command("report").status == 0
    text = Path("opencl-report.json").read_text()
    found = json.loads(text)
    assert (found["chosen"], found["self_tests"]["profiles"]["fp32"]) == (device.info.name, device.profile.name)
    for case in found["benchmark"].values():
        assert case["fp32"]["difference"] < 1e-5 and case["fp16"]["difference"] < 5e-3
        assert case["cpu"]["median_ms"] > 0
    assert not any(private in text for private in (str(Path.home()), str(Path.cwd()), f'"{platform.node()}"'))


def test_with_no_device_a_report_says_why_and_replaces_no_file(command, monkeypatch):
    monkeypatch.setattr(devices, "_enumerate", lambda: devices.Listing(faults=["cannot open /home/ann lee/driver.so"]))
    assert command("report", "mine.json").status == 0
    text = Path("mine.json").read_text()
    assert "no OpenCL device was found" in text
    assert "ann" not in text.replace("cannot", "") and "lee" not in text
    assert command("report", "mine.json").status != 0
