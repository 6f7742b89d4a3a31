"""Weights seen as images, which some GPUs read through a faster cache."""

import numpy as np
import pyopencl as cl


def image_of(buffer: cl.Buffer, dtype: np.dtype, elements: int) -> cl.Image:
    """The same memory, four floats or halves to a pixel."""
    channels = cl.channel_type.HALF_FLOAT if dtype == np.float16 else cl.channel_type.FLOAT
    form = cl.ImageFormat(cl.channel_order.RGBA, channels)
    return cl.create_image(buffer.context, cl.mem_flags.READ_ONLY, form, (elements // 4,), buffer=buffer)
