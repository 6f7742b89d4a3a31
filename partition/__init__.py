"""Planning: an ONNX graph goes in, a list of kernel launches comes out."""
