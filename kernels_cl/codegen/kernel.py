"""A finished kernel, and the builder that collects its arguments and hooks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.cpu_emitter import CpuEmitter
from onnxruntime_ep_opencl.kernels_cl.codegen.emitter import Emitter
from onnxruntime_ep_opencl.kernels_cl.codegen.literals import Role, marked, unmarked
from onnxruntime_ep_opencl.kernels_cl.codegen.no_addresses import with_half_conversions, with_unpacked_sizes
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import Parts
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Buffer, Expr, Store
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

ERROR_FLAG = Buffer(INT32, 1, zeroed=True)
"""Where a kernel writes the code of an index that was out of range."""

TAKES_ADDRESSES = "// Its pointers are passed as numbers.\n"
"""Added to a source whose kernel is given addresses in place of buffers."""
type Streaming = Literal["none", "written", "all"]
"""The buffers that a kernel passes over once."""


class Stage(NamedTuple):
    """What a back end must know to make a kernel one stage of a longer launch."""

    occupancy: int
    """Work-groups on a compute unit, which sets the registers of the whole launch."""
    condition: Mapping[Index, int]
    """The values that these indices have whenever it has work-groups."""
    read_early: frozenset[str] = frozenset()
    """The arguments that it may read before the stages ahead of it have ended."""


@dataclass(frozen=True)
class Kernel:
    """Its source defines `run`, which takes the buffers and then, if there are any, the scalars as one struct."""

    name: str
    """As the command prints it."""
    code: str
    """Its source, but for the macros `PARAMS` and `ARGS` and the type `Sizes`, and with marks on its literals."""
    arguments: Mapping[Buffer, str]
    written: frozenset[Buffer]
    scalars: tuple[Index, ...]
    groups: Index
    """Work-groups to launch. A variant that does not suit the shape at hand has none."""
    group_size: int
    streaming: Streaming = "none"
    tuning: tuple[str, str] | None = None
    """The keys of the problem that it solves and of the tile that was chosen, if there was a choice."""
    block: int = 0
    """If any range of its work-groups can be launched alone: they take so many rows or elements at a time, in order."""
    is_memory_bound: bool = False
    """Whether it loses next to nothing when a few of its sizes are not compiled in."""
    unpacks_sizes: bool = False
    parts: Parts | None = None
    """If one launch could take too long."""
    image: str = ""
    """The name of the weights that it takes as a one-dimensional image of four channels, if any."""
    stage: Stage | None = None
    is_chain: bool = False
    """Whether some of its work-groups read what others wrote. `restrict` would let those loads move."""

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(self.arguments)

    @cached_property
    def source(self) -> str:
        parameters = {
            name: f"global {c_type(buffer.dtype)} *{'' if self.is_chain else 'restrict '}{name}"
            if buffer in self.written
            else f"global const {c_type(buffer.dtype)} *restrict {name}"
            for buffer, name in self.arguments.items()
        }
        if self.image:
            parameters[self.image] = f"read_only image1d_buffer_t {self.image}"
        if self.scalars and self.unpacks_sizes:
            return with_unpacked_sizes(self.sizes_type + unmarked(self.code), parameters, len(self.scalars))
        if self.scalars:
            parameters["sizes"] = "const Sizes sizes"
        macros = f"#define PARAMS {', '.join(parameters.values())}\n#define ARGS {', '.join(parameters)}\n"
        return macros + self.sizes_type + unmarked(self.code)

    @property
    def sizes_type(self) -> str:
        return f"typedef struct {{ long at[{len(self.scalars)}]; }} Sizes;\n" if self.scalars else ""

    def only_if(self, enabled: Index) -> Kernel:
        """A variant for the sizes at which `enabled` is 1."""
        return replace(self, groups=self.groups * enabled)

    def streams(self, buffer: Buffer) -> bool:
        """Whether it passes over `buffer` without coming back to it time and again."""
        return self.streaming == "all" or (self.streaming == "written" and buffer in self.written)

    def with_constant_pool(self, pool: Buffer, starts: Mapping[Buffer, int]) -> Kernel:
        """The kernel that finds these buffers, which it only reads, at those bytes of `pool`."""
        name = f"pool_{min(self.arguments[buffer] for buffer in starts)}"
        aliases = "".join(
            f"#define {self.arguments[buffer]} ((global const {c_type(buffer.dtype)} *)"
            f"({name} + {marked(start, Role.OFFSET)}))\n"
            for buffer, start in starts.items()
        )
        others = {buffer: own for buffer, own in self.arguments.items() if buffer not in starts}
        return replace(self, code=aliases + self.code, arguments=others | {pool: name})


class KernelBuilder:
    """Hooks become C functions whose first argument is `ARGS`; the kernel's own parameter list is `PARAMS`."""

    def __init__(self, profile: Profile) -> None:
        from onnxruntime_ep_opencl.kernels_cl.codegen.templates import TEMPLATES  # carving need not wait for Jinja

        self.profile, self._templates = profile, TEMPLATES
        self._buffers: dict[Buffer, str] = {}
        self._written: set[Buffer] = set()
        self._scalars: dict[Index, str] = {}
        self._definitions: dict[tuple[str, str], str] = {}
        self._hooks: list[str] = []

    def buffer(self, buffer: Buffer, written: bool = False) -> str:
        if written:
            self._written.add(buffer)
        return self._buffers.setdefault(buffer, f"buffer{len(self._buffers)}")

    @property
    def buffer_names(self) -> frozenset[str]:
        return frozenset(self._buffers.values())

    def scalar(self, index: Index) -> str:
        """A 64-bit argument that the host computes."""
        return self._scalars.setdefault(index, f"sizes.at[{len(self._scalars)}]")

    def size(self, index: Index, role: Role = Role.SIZE) -> str:
        """C for an `int` that is compiled in, or else passed by the host."""
        if isinstance(index, ix.Poly):
            return f"(int){self.scalar(index)}"
        return marked(index, role)

    def error_arguments(self, code: int) -> str:
        return f"{self.buffer(ERROR_FLAG, written=True)}, {self.scalar(code)}"

    def define(self, helper: str, type_name: str, width: int) -> None:
        """Add a helper function to the kernel. A back end's own version goes before the shared one."""
        if (helper, type_name) not in self._definitions:
            folders = f"backends/{self.profile.backend}", "codegen"
            template = self._templates.select_template([f"{folder}/functions/{helper}.cl" for folder in folders])
            suffix = width if width > 1 else ""
            self._definitions[helper, type_name] = template.render(type=type_name, width=suffix, profile=self.profile)

    def limit_registers(self, count: int) -> None:
        """Define the statement `LIMIT_REGISTERS`, which back ends follow if their compiler can."""
        self.define("register_limit", "", count)

    def emitter(self, lane: Index = 0) -> Emitter:
        return (CpuEmitter if self.profile.is_cpu else Emitter)(self, lane)

    def load_hook(
        self, name: str, parameters: Sequence[ix.Var], value: Expr, lane: Index = 0, values: Sequence[Expr] = ()
    ) -> None:
        """Define `name(ARGS, parameters..., values...)`, which returns `value`. The values are `named` expressions."""
        emitter = self.emitter(lane)
        with emitter.block(self._signature(c_type(value.dtype, emitter.width), name, parameters, values, emitter)):
            emitter.line(f"return {emitter.value(value)};")
        self._hooks.append(emitter.take())

    def store_hook(
        self, name: str, parameters: Sequence[ix.Var], values: Sequence[Expr], stores: Sequence[Store], lane: Index = 0
    ) -> None:
        """Define `name(ARGS, parameters..., values...)`, which makes `stores`."""
        emitter = self.emitter(lane)
        with emitter.block(self._signature("void", name, parameters, values, emitter)):
            for store in stores:
                emitter.store(store)
        self._hooks.append(emitter.take())

    @staticmethod
    def _signature(
        result: str, name: str, parameters: Sequence[ix.Var], values: Sequence[Expr], emitter: Emitter
    ) -> str:
        declared = ["PARAMS", *(f"int {var.name}" for var in parameters)]
        declared += [f"{c_type(v.dtype, emitter.width if emitter.varies(v) else 1)} {v.attr}" for v in values]
        return f"INLINE {result} {name}({', '.join(declared)})"

    def build(
        self,
        template: str,
        groups: Index,
        group_size: int,
        name: str = "",
        streaming: Streaming = "none",
        in_parts: Parts | None = None,
        **values: Any,
    ) -> Kernel:
        """Render `template`, which can call `size(index)` and `buffer(buffer, written)`.

        By default the kernel has the name of the file.
        """
        shared = {"size": self.size, "profile": self.profile, "group_size": group_size}
        body = self._templates.get_template(f"{template}.cl").render(
            shared, buffer=self.buffer, resumes=in_parts is not None and in_parts.resumes, **values
        )
        code = self._templates.get_template("codegen/frame.cl").render(
            shared,
            in_parts=in_parts,
            functions=[*self._definitions.values(), *self._hooks],
            body=body,
        )
        if self.profile.avoids_addresses and "cl_khr_fp16" in self.profile.info.extensions:
            code = with_half_conversions(code)
        arguments = dict(self._buffers), frozenset(self._written), tuple(self._scalars)
        name = name or template.rpartition("/")[2]
        unpacks_sizes = self.profile.avoids_addresses
        return Kernel(
            name, code, *arguments, groups, group_size, streaming, unpacks_sizes=unpacks_sizes, parts=in_parts
        )
