"""Builds and caches OpenCL programs."""
