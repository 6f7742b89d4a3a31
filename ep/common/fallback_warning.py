"""How the provider says that it has given way to the CPU provider."""

import warnings


class FallbackWarning(RuntimeWarning):
    """Something that was meant for the OpenCL device runs on the CPU provider."""


def warn_of_fallback(what_happened: str, cause: object) -> None:
    message = f"{what_happened} and runs on the CPU provider (set on_error=raise to stop instead): {cause}"
    warnings.warn(message, FallbackWarning, stacklevel=2)
