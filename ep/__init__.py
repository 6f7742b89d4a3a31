"""Run ONNX models on any OpenCL device through ONNX Runtime."""
