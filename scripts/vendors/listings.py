"""Reads registers, scratch memory and the main loop out of each compiler's listing."""

import re
from typing import NamedTuple


class Statistics(NamedTuple):
    registers: int = 0
    """In the compiler's own unit: for a work-item, or on Intel's GPUs for a thread."""
    scratch: int = 0
    """Bytes of spills and private arrays for a work-item, or the instructions that move them."""
    occupancy: int = 0
    """Waves or threads that a compute unit's scheduler holds."""
    instructions: int = 0
    per_multiply_add: float | None = None
    """Instructions of the innermost loop with the most multiply-adds, for each of these."""
    error: str = ""


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else 0


def _loop_ratio(lines: list[str], label: str, branch: str, multiply_add: str) -> float | None:
    places = {found[1]: number for number, line in enumerate(lines) if (found := re.match(label, line))}
    jumps = [(found[1], number) for number, line in enumerate(lines) if (found := re.search(branch, line))]
    ends = {places[name]: end for name, end in jumps if places.get(name, end) < end}
    innermost = [
        lines[start:end] for start, end in ends.items() if not any(start < s and e <= end for s, e in ends.items())
    ]
    counts = [(len(re.findall(multiply_add, "\n".join(loop))), len(loop)) for loop in innermost]
    products, length = max(counts, default=(0, 0))
    return length / products if products >= 16 else None


def intel(log: str) -> Statistics:
    lines = [line for line in log.partition("\nL0:")[2].splitlines() if line.strip()]
    width = _number(r"simd_size: +(\d+)", log)
    scratch = sum(map(int, re.findall(r"(?:spill|private)_size: +(\d+)", log)))
    return Statistics(
        len(set(re.findall(r"\br(\d+)", "\n".join(lines)))),
        -(-scratch // width),
        _number(r"eu_thread_count: +(\d+)", log),
        len(lines),
        _loop_ratio(lines, r"(L\d+):", r"\b(?:jmpi|while|goto\S*) .* (L\d+) *(?:\{.*)?$", r"\b(?:mad |dp4a|dpas)"),
    )


_AMD_MULTIPLY_ADD = r"\bv_(?:dual_|pk_)?(?:fma|mad|mac|dot|wmma|mfma)"


def _amd_lines(code: str) -> list[str]:
    return re.findall(r"^(?:\t[a-z]\w+_\w+.*|\.?L?BB\w+:)", code, re.MULTILINE)


def amd(log: str) -> Statistics:
    lines = _amd_lines(log.partition("\nrun:")[2].partition(".Lfunc_end")[0])
    kernel = log.partition("\nrun:")[2]
    return Statistics(
        _number(r"\.vgpr_count: +(\d+)", log),
        _number(r"\.private_segment_fixed_size: +(\d+)", log),
        _number(r"; Occupancy: (\d+)", kernel),
        len(lines),
        _loop_ratio(lines, r"(\.LBB\w+):", r"branch\w* (\.LBB\w+)", _AMD_MULTIPLY_ADD),
    )


def radeon(log: str) -> Statistics:
    *_, before, statistics = ["", *log.split("*** SHADER STATS ***")]
    lines = _amd_lines(before)
    return Statistics(
        _number(r"VGPRS: (\d+)", statistics),
        _number(r"Scratch: (\d+)", statistics) // 64,
        _number(r"Max Waves: (\d+)", statistics),
        len(lines),
        _loop_ratio(lines, r"(BB\d+):", r"branch\w* (BB\d+)", _AMD_MULTIPLY_ADD),
    )


def adreno(log: str) -> Statistics:
    last = log.replace("MESA: info: ", "").rpartition("Native code")[2]
    lines = [line for line in last.splitlines() if not re.search(r"\bnop\b", line)]
    return Statistics(
        4 * _number(r"(\d+) full", last),
        len(re.findall(r"\b(?:ldp|stp)\.", last)),
        _number(r"(\d+) max_waves", last),
        _number(r"(\d+) non-nops", last),
        _loop_ratio(lines, r"(l\d+):", r"#(l\d+)", r"\b(?:mad\.f|dp4acc)"),
    )


def mali(log: str) -> Statistics:
    *_, last = log.split("MESA_SHADER_KERNEL shader:")
    spills = _number(r"(\d+):\d+ spills", last) + _number(r"\d+:(\d+) spills", last)
    return Statistics(
        _number(r"(\d+) registers used", last), spills, _number(r"(\d+) threads", last), _number(r"(\d+) instrs", last)
    )
