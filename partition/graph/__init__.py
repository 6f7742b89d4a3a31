"""ONNX graphs and files."""
