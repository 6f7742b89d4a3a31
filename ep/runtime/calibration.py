"""Tests and times each special path once on a device whose speed is not known, and keeps the findings."""

import json
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import pyopencl as cl

from onnxruntime_ep_opencl.common.compare import distance
from onnxruntime_ep_opencl.common.disk_cache import cache_for
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.compiler.pool import BuildRefused, WorkerDied
from onnxruntime_ep_opencl.device.device import Device, DeviceError, DeviceLost
from onnxruntime_ep_opencl.kernels_cl.backends.protocol import backend_of
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Arithmetic
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.kernels_cl.target.profiles import with_large_tiles
from onnxruntime_ep_opencl.runtime.executor import Executor, LaunchTime
from onnxruntime_ep_opencl.runtime.group_limits import with_groups_that_fit
from onnxruntime_ep_opencl.runtime.throughput import Throughput, measure_throughput

_VERSION = 2
"""Of the stored findings. Raise it when the tiles or their estimates change."""
_N, _K, _ROWS_PER_UNIT, _MOST_ROWS = 256, 512, 256, 16384
_LONGEST_SECONDS = 0.01  # of a trial at the device's peak speed
_REPEATS = 3
_TOLERANCE = {"fp32": 1e-5, "fp16": 2e-3, "exact": 0}
_ZERO_POINT = 119
_WORTH_LARGE_TILES = _NOTICEABLY_SLOWER = 1.1
_ROW_PIECES, _SHORT_ROW = 16, 256

type Product = tuple[ir.Model, np.ndarray, np.ndarray]
"""A model, its input and its result."""


class Finding(NamedTuple):
    slowdown: float = math.inf
    fault: str = ""
    multiply_adds_per_second: float = 0


class Calibration(NamedTuple):
    profile: Profile
    findings: dict[str, Finding]
    """By variant."""
    reductions: Finding | None
    """Of those by sub-groups, if the device has any."""


def _tiles(problem: Problem, profile: Profile) -> list[Tile]:
    return list(backend_of(profile).matmul_tiles(problem, profile))


def _product(rows: int, arithmetic: Arithmetic) -> Product:
    random = np.random.default_rng(0)
    given: np.ndarray
    weights: dict[str, np.ndarray]
    if arithmetic == "exact":
        given = random.integers(0, 256, (rows, _K), np.uint8)
        weights = {"w": random.integers(-128, 128, (_K, _N), np.int8), "zero": np.array(_ZERO_POINT, np.uint8)}
        expected = ((given.astype(np.float32) - _ZERO_POINT) @ weights["w"].astype(np.float32)).astype(np.int32)
    else:
        given = random.standard_normal((rows, _K), np.float32)
        weights = {"w": random.standard_normal((_K, _N), np.float32) / 20}
        expected = given @ weights["w"]
    x = ir.val("x", ir.DataType.from_numpy(given.dtype), given.shape)
    y = ir.val("y", ir.DataType.from_numpy(expected.dtype))
    constants = [ir.Value(name=name, const_value=ir.tensor(array)) for name, array in weights.items()]
    node = ir.node("MatMulInteger" if arithmetic == "exact" else "MatMul", [x, *constants], outputs=[y])
    graph = ir.Graph([x], [y], nodes=[node], initializers=constants, opset_imports={"": 21})
    return ir.Model(graph, ir_version=10), given, expected


class _Trial(NamedTuple):
    results: list[np.ndarray]
    runs: list[list[LaunchTime]]
    fault: str = ""


def _trial(device: Device, profile: Profile, options: Options, model: ir.Model, given: np.ndarray) -> _Trial:
    executor = Executor(model.clone(), device.current(), options, profile)
    try:
        results = with_groups_that_fit(executor, partial(executor.outputs_for, [given]), lambda: True)
        return _Trial(list(results), [executor.profile([given]) for _ in range(_REPEATS)])
    except (BuildRefused, WorkerDied, DeviceLost, cl.LogicError) as error:
        return _Trial([], [], str(error).splitlines()[0])
    finally:
        executor.close()


def _least_seconds(runs: list[list[LaunchTime]]) -> float:
    return min(sum(launch.end_ns - launch.start_ns for launch in run) for run in runs) / 1e9


def _reductions(rows: int) -> tuple[ir.Model, np.ndarray]:
    """Long rows and short ones, with a NaN and a row of infinities."""
    given = np.random.default_rng(0).standard_normal((rows, _ROW_PIECES, _SHORT_ROW), np.float32)
    given[0, 1, 77], given[1, 2] = np.nan, -np.inf
    x = ir.val("x", ir.DataType.FLOAT, given.shape)
    nodes = [
        ir.node(op_type, [x], attributes, outputs=[ir.val(op_type, ir.DataType.FLOAT)])
        for op_type, attributes in (("Softmax", {"axis": 1}), ("ReduceMin", {"axes": [2]}))
    ]
    graph = ir.Graph([x], [node.outputs[0] for node in nodes], nodes=nodes, opset_imports={"": 12})
    return ir.Model(graph, ir_version=10), given


def _try_reductions(device: Device, profile: Profile, options: Options, rows: int) -> Finding:
    """Its slowdown is against the reductions in local memory."""
    model, given = _reductions(rows)
    plain, special = (_trial(device, each, options, model, given) for each in (_without_reductions(profile), profile))
    if fault := special.fault or plain.fault:
        return Finding(fault=fault)
    if not distance(special.results, plain.results) <= _TOLERANCE["fp32"]:
        return Finding(fault="a row came out wrong")
    seconds = _least_seconds(plain.runs)
    return Finding(float(f"{_least_seconds(special.runs) / seconds:.3g}") if seconds > 0 else 1)


def _without_reductions(profile: Profile) -> Profile:
    return replace(profile, sub_groups=profile.sub_groups.without("reduce"))


def _try_variant(
    device: Device,
    profile: Profile,
    options: Options,
    problem: Problem,
    variant: str,
    product: Callable[[int, Arithmetic], Product],
) -> Finding:
    others = {tile.variant for tile in _tiles(problem, profile)} - {variant}
    alone = replace(profile, slowdowns=tuple((other, math.inf) for other in sorted(others)))
    model, given, expected = product(problem.M, problem.arithmetic)
    options = replace(options, precision="fp16" if problem.arithmetic == "fp16" else "fp32")
    trial = _trial(device, alone, options, model, given)
    if trial.fault or not distance(trial.results[0], expected) <= _TOLERANCE[problem.arithmetic]:
        return Finding(fault=trial.fault or "a product came out wrong")
    runs = [[launch for launch in run if launch.tuning] for run in trial.runs]
    seconds = _least_seconds(runs)
    if seconds <= 0:  # a driver without a clock
        return Finding(profile.slowdown(variant))
    problem_key, tile_key = runs[0][0].tuning or ("", "")
    problem = Problem(**json.loads(problem_key))
    tile = next((tile for tile in _tiles(problem, alone) if tile.key == tile_key), None)
    if tile is None or tile.variant != variant:
        return Finding(fault="its work-groups are too large")
    slowdown = seconds * profile.cycles_per_second / tile.estimate(problem, alone, tile.costs)
    return Finding(float(f"{slowdown:.3g}"), "", problem.M * _N * _K / seconds)


def _settled(device: Device, options: Options, subject: str, measure: Callable[[], Any]) -> Any:
    """Processes that share a cache all take the first measurement that reached it, and so choose the same tiles."""
    kept = cache_for(device.listed.identity, options.cache_dir)
    key = f"calibration {_VERSION} of the profile {device.profile.name}: {subject}"
    return json.loads(kept.read(key) or kept.write_first(key, json.dumps(measure()).encode()))


def calibration_of(device: Device, options: Options) -> Calibration:
    """For the variants that the precision of `options` can use."""
    throughput = Throughput(*_settled(device, options, "throughput", partial(measure_throughput, device, options)))
    info = replace(device.profile.info, compute_units=throughput.units)
    profile = replace(device.profile, info=info, cycles_per_second=throughput.cycles_per_second)
    affordable = int(_LONGEST_SECONDS * throughput.multiply_adds_per_second / (_N * _K))
    rows = max(min(_ROWS_PER_UNIT * throughput.units, _MOST_ROWS, affordable) // 128, 1) * 128 - 3  # a ragged edge
    floats, findings = Problem(1, rows, _N, _K, "fp32", has_plain_weights=True), dict[str, Finding]()

    product = cache(_product)

    def finding(profile: Profile, problem: Problem, variant: str, label: str = "") -> Finding:
        trial = partial(_try_variant, device, profile, options, problem, variant, product)
        return Finding(*_settled(device, options, variant + label, trial))

    def try_each(problem: Problem) -> None:
        for variant in sorted({tile.variant for tile in _tiles(problem, profile)} - {*findings}):
            findings[variant] = finding(profile, problem, variant)

    try_each(floats)
    if all(found.fault for found in findings.values()):
        raise DeviceError(f"{device.info.name} cannot multiply matrices: {next(iter(findings.values())).fault}")
    large = with_large_tiles(profile)
    if added := [tile for tile in _tiles(floats, large) if tile not in _tiles(floats, profile)]:
        variant = min(added, key=lambda tile: tile.estimate(floats, replace(large, slowdowns=()), tile.costs)).variant
        found = finding(large, floats, variant, ", large")
        if found.multiply_adds_per_second > _WORTH_LARGE_TILES * max(
            f.multiply_adds_per_second for f in findings.values()
        ):
            profile, findings[variant] = large, found
            try_each(floats)
    try_each(floats._replace(arithmetic="exact", has_plain_weights=False))
    if options.precision == "fp16":
        try_each(floats._replace(arithmetic="fp16"))
    slowdowns = dict(profile.slowdowns) | {variant: found.slowdown for variant, found in findings.items()}
    profile, reductions = replace(profile, slowdowns=tuple(slowdowns.items())), None
    if profile.sub_groups.reducing_width:
        trial = partial(_try_reductions, device, profile, options, rows // 8)
        reductions = Finding(*_settled(device, options, "reductions by sub-groups", trial))
        profile = _without_reductions(profile) if reductions.slowdown > _NOTICEABLY_SLOWER else profile
    return Calibration(profile, findings, reductions)


def calibrated_profile(device: Device, options: Options) -> Profile:
    profile, findings, reductions = calibration_of(device, options)
    subjects = {f"the tiles called {variant!r}": found for variant, found in findings.items()}
    for subject, found in (*subjects.items(), ("reductions by sub-groups", reductions)):
        if found and found.fault:
            warnings.warn(f"{subject} are not used on {device.info.name}: {found.fault}", RuntimeWarning, 3)
    return profile
