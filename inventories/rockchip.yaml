# farm agent install -i inventories/rockchip.yaml
defaults:
  ssh: {user: radxa}
  labels: [rockchip]
  # `rknn` installs nothing: it checks that workers see the vendor's rknnlite.
  install: [rknn, onnxruntime, tflite]

devices:
  rock5b-01:
    host: rock5b-01.lab.example
    labels: [rk3588]
  opi5-01:
    host: opi5-01.lab.example
    labels: [rk3588]
    ssh: {user: orangepi}
    # For an image without rknnlite. The wheel still needs the vendor's /usr/lib/librknnrt.so.
    install: [rknn, rknn-toolkit-lite2==2.3.2, onnxruntime]
