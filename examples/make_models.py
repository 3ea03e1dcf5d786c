"""Write the models that demo.yaml runs: two small convolutional networks, each as ONNX and as TFLite."""

from pathlib import Path

from benchfarm.models.samples import SAMPLES, as_onnx, as_tflite

folder = Path(__file__).with_name("models")
folder.mkdir(exist_ok=True)
for name, net in SAMPLES.items():
    (folder / f"{name}.onnx").write_bytes(as_onnx(net))
    (folder / f"{name}.tflite").write_bytes(as_tflite(net))
