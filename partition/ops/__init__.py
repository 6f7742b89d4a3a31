"""Operator lowerings, one module per family."""
