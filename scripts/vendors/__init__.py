"""Compiles a model's kernels with GPU vendors' own compilers, without their hardware."""
