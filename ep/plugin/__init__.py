"""The plugin execution provider: ONNX Runtime's C interface, driven from Python."""
