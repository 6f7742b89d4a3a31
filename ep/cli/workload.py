"""The model that a command works on, with its inputs and its two sessions."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from onnxruntime_ep_opencl.api.registration import session_options
from onnxruntime_ep_opencl.api.sample_inputs import Feeds, make_feeds
from onnxruntime_ep_opencl.cli.errors import CommandError
from onnxruntime_ep_opencl.common.cpu_provider import cpu_options, cpu_session
from onnxruntime_ep_opencl.common.messages import one_line
from onnxruntime_ep_opencl.common.options import Options, is_given
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.partition.graph import ep_context
from onnxruntime_ep_opencl.partition.graph.model_file import check_target, files_of, load_model, written_atomically
from onnxruntime_ep_opencl.partition.graph.rewrite import make_plain

type Values = dict[str, Any]
DEFAULT_TOLERANCES = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2}


class Workload:
    def __init__(
        self,
        path: Path,
        shape_options: Sequence[str],
        archive: Path | None,
        provider_options: Mapping[str, str | None],
    ) -> None:
        self.path = path
        self.shape_options = shape_options
        self.archive = archive
        self.provider_options = provider_options
        self.options = Options.resolve(provider_options)
        self.model = load_model(path)

    @cached_property
    def feeds(self) -> Feeds:
        return make_feeds(self.model.graph, self.shape_options, self.archive)

    @property
    def device(self) -> Device:
        return open_device(self.options.device, self.options.cache_dir)

    @property
    def converted_nodes(self) -> list[ir.Node]:
        return [node for node in self.model.graph if ep_context.is_context_node(node)]

    @property
    def precision(self) -> Any:
        """A converted model brings its own."""
        if self.converted_nodes and not is_given("precision", self.provider_options):
            return ep_context.read_subgraph(self.converted_nodes[0])[1]
        return self.options.precision

    def plain_model(self) -> ir.Model:
        """A copy of the model that the CPU provider can run, even if the file is a converted one."""
        model = load_model(self.path)
        make_plain(model)
        return model

    def device_options(self) -> ort.SessionOptions:
        """A command reports on the device, so a failure there must not be hidden by a fallback."""
        options: dict[str, Any] = {**self.provider_options, "on_error": "raise", "precision": self.precision}
        options["background_builds"] = False
        open_device(self.options.device, self.options.cache_dir)  # ONNX Runtime would bury this message in its own
        return session_options(cpu_options(), **options)

    def device_session(self) -> ort.InferenceSession:
        return ort.InferenceSession(self.path, self.device_options(), enable_fallback=False)

    def cpu_session(self) -> ort.InferenceSession:
        if self.converted_nodes:
            return cpu_session(self.plain_model())
        return ort.InferenceSession(self.path, cpu_options(), ["CPUExecutionProvider"], enable_fallback=False)

    def run_on_cpu(self, session: ort.InferenceSession) -> list[Any]:
        feeds = self.feeds
        try:
            return session.run(None, feeds)
        except Exception as error:
            refusal = f"the CPU provider refuses the inputs ({self.describe_feeds()})"
            raise CommandError(f"{refusal}; give --shape or --inputs that suit the model: {one_line(error)}") from None

    def exact_outputs(self) -> Values:
        return run_unoptimised(self.plain_model(), self.feeds)

    @property
    def cpu_shortcuts(self) -> str:
        """Why the CPU provider's usual results may be further from the truth than `exact_outputs`."""
        nodes = self.plain_model().graph.all_nodes()
        level = max((node.attributes.get_int("accuracy_level", 0) for node in nodes), default=0)
        if rounded := {2: "float16", 3: "bfloat16", 4: "8 bits"}.get(level):
            return f"at accuracy_level={level} it rounds activations to {rounded}"
        return "its rewrites of the graph round differently"

    def describe_feeds(self) -> str:
        return ", ".join(f"{name}={'x'.join(map(str, array.shape)) or 'scalar'}" for name, array in self.feeds.items())

    def check_output(self, target: Path | None, force: bool) -> None:
        if target is not None:
            check_target(target, files_of(self.model, self.path) | ({self.archive} if self.archive else set()), force)


def write_file(path: Path, content: bytes) -> None:
    with written_atomically(path) as draft:
        draft.write_bytes(content)


def run_by_name(session: ort.InferenceSession, values: Values) -> Values:
    feeds = {entry.name: values[entry.name] for entry in session.get_inputs()}
    feeds |= {
        entry.name: values[entry.name] for entry in session.get_overridable_initializers() if entry.name in values
    }
    return dict(zip((entry.name for entry in session.get_outputs()), session.run(None, feeds), strict=True))


def run_unoptimised(model: ir.Model, values: Values) -> Values:
    """On the CPU provider, with none of its shortcuts: no rewrites, no rounded activations and no saturating sums."""
    if any("accuracy_level" in node.attributes for node in model.graph.all_nodes()):
        model = model.clone()
        for node in model.graph.all_nodes():
            node.attributes.pop("accuracy_level", None)
    options = cpu_options()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return run_by_name(cpu_session(model, options), values)


def require_launches(count: int) -> None:
    if not count:
        raise CommandError("nothing in this model runs on the device with these inputs; try `ort-opencl explain`")
