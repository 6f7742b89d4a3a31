"""Kernels that every back end shares."""
