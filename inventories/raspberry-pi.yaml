# farm agent install -i inventories/raspberry-pi.yaml
# The boards need the 64-bit Raspberry Pi OS. With no `install`, each gets onnxruntime and tflite.
defaults:
  ssh: {user: pi}
  labels: [raspberry-pi]
  cache_gb: 4                        # An SD card is small.

devices:
  pi5-01: {host: pi5-01.local, labels: [pi5], price: 80}
  pi5-02: {host: pi5-02.local, labels: [pi5], price: 80}
  pi4-01:
    host: pi4-01.local
    labels: [pi4]
    install: [tflite, onnxruntime==1.19.2]
    price: 55
