"""Chooses among the kernels of a back end."""
