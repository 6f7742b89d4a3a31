from onnxruntime_ep_opencl.cli.main import main

main()
