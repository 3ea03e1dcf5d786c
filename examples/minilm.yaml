# A text model from the Hugging Face Hub, at three sequence lengths. It downloads 90 MB once.
models:
  - path: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    name: minilm
    dims: {batch_size: 1, sequence_length: [16, 128, 512]}
