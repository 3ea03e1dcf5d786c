# farm agent install -i inventories/jetson.yaml
defaults:
  ssh: {user: nvidia}
  labels: [jetson]
  # `tensorrt` installs nothing: it checks that workers see JetPack's own.
  install: [tensorrt, onnxruntime, tflite]
  env: {LD_LIBRARY_PATH: /usr/local/cuda/lib64}

devices:
  orin-nano-01:
    host: orin-nano-01.lab.example
    labels: [orin, jetpack-6]
    price: 249
  agx-orin-01:
    host: agx-orin-01.lab.example
    labels: [orin, jetpack-6]
    power_cycle: [pdu, cycle, "3"]   # Your own command, which runs on the coordinator's machine.
    price: 1999
    # A GPU build made for this JetPack gets the environment `onnxruntime-gpu`.
    # install: [tensorrt, onnxruntime, wheels/onnxruntime_gpu-1.20.0-cp310-cp310-linux_aarch64.whl]
  xavier-nx-01:
    host: xavier-nx-01.lab.example
    labels: [xavier, jetpack-5]      # Python 3.8, so `tflite` means tflite-runtime.
