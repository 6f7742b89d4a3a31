"""A whole back end: one work-item computes one result. test_protocol.py installs it in a copy of the package."""

from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.backends.protocol import Backend
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout


@dataclass(frozen=True)
class ToyTile(Tile):
    family = "toy"

    def estimate(self, problem, profile, costs):
        return problem.K

    def kernels(self, matmul, profile, enabled):
        builder = KernelBuilder(profile)
        batch, k = ix.Var(matmul.batch, "batch"), ix.Var(matmul.K, "k")
        row, column = ix.Var(matmul.M, "row"), ix.Var(matmul.N, "column")
        builder.load_hook("left", [batch, row, k], matmul.left(batch, row, k))
        builder.load_hook("right", [batch, column, k], matmul.right(batch, column, k, WeightLayout(1, 1)))
        matmul.define_store(builder, widest=1)
        return [builder.build("backends/toy/toy_matmul", self.count(matmul) * enabled, 1, **self.geometry(matmul))]


class ToyBackend(Backend):
    def matmul_tiles(self, problem, profile):
        return [ToyTile(M=1, N=1, K=1, split_k=1)]


BACKEND = ToyBackend()
