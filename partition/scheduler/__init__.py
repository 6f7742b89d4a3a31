"""Fusion, layouts and memory planning."""
