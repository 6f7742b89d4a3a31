"""8-bit and float16 forms of a model, made by ONNX Runtime's own tools."""

from pathlib import Path

import numpy as np

FORMATS = {"_int8": "QOperator", "_qdq": "QDQ"}
"""By the ending of an architecture's name."""
FLOAT16 = "_float16"


def halve(path: Path) -> None:
    """Its inputs and outputs stay float32."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True, max_finite_val=65504), path)


def quantise(source: Path, target: Path, ending: str, feeds: dict[str, np.ndarray]) -> None:
    """Calibrates on `feeds`. Activations are unsigned and weights signed, which is the CPU provider's fastest mix."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._remaining = [feeds]

        def get_next(self) -> dict[str, np.ndarray] | None:
            return self._remaining.pop() if self._remaining else None

    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    quantization.quantize_static(
        target,
        target,
        Samples(),
        quant_format=quantization.QuantFormat[FORMATS[ending]],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
