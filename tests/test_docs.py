"""The manual stays true to the code."""

import re
import textwrap
from pathlib import Path

import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from onnxruntime_ep_opencl.partition.plan.planner import first_plan
from support.helpers import parse_model, random_array

ROOT = Path(__file__).parent.parent


def test_the_architecture_shows_a_real_kernel():
    page = (ROOT / "docs/architecture.md").read_text()
    weights = {"w": random_array(64, 32), "bias": random_array(32)}
    model = ir.from_proto(parse_model(re.search(r"^g \(.*", page, re.MULTILINE)[0], weights))
    profile = profile_for(DeviceInfo("GPU", "any", False, 132, 1024, 48 << 10, 2**34, 2**36))
    plan, _ = first_plan(model, [(8, 64)], None, profile, "fp32")
    assert len(plan.kernels) == 3
    for hook in textwrap.dedent(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1]).split("\n\n"):
        assert hook.strip() in plan.kernels[0].source


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor
