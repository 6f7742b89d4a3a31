"""Modules are imported on first use, and kernel templates are data, so PyInstaller would find neither."""

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

hiddenimports = [*collect_submodules("onnxruntime_ep_opencl", lambda name: ".cli" not in name), "_cffi_backend"]
datas = collect_data_files("onnxruntime_ep_opencl") + copy_metadata("onnxruntime-ep-opencl") + copy_metadata("pyopencl")
