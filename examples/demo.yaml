# Two models on ONNX Runtime and LiteRT. `make demo` writes them with make_models.py, then runs this.
models:
  - path: models/*.onnx
    dims: {batch: 1}
    backends: {name: onnxruntime, threads: [1, 2]}
  - path: models/*.tflite
    dims: {batch: 1}
    backends: {name: tflite, threads: [1, 2]}
