"""Check torch on CUDA and the NVML readings against independent measurements, through real workers.

It needs an NVIDIA GPU, torch, torchvision and the agent's own libraries, but no coordinator:
    PYTHONPATH=agent python benchmarks/gpu.py
"""

import io
import json
import sys
import tempfile
import threading
from itertools import product
from pathlib import Path

import numpy as np
import pynvml
import torch
import torchvision
from torch.utils.benchmark import Timer

from benchfarm_agent.rpc.agent_pb2 import ModelFile, Repeat, Round, Settings, Step, Worker
from benchfarm_agent.service.artifact_cache import ArtifactCache
from benchfarm_agent.service.capabilities import Environments
from benchfarm_agent.service.host_lock import HostLock
from benchfarm_agent.service.round_runner import RoundRunner
from benchfarm_agent.worker.tensors import Tensor, read_tensors, write_tensors

TIMED_S = 3


def run_round(folder, backend, model_path, images, options, last, accelerator="cuda:0"):
    cache, inputs = ArtifactCache(folder / "cache"), io.BytesIO()
    write_tensors(inputs, [Tensor.of("x", images.numpy())])
    worker = Worker(
        environment="default",
        files=[ModelFile(name=model_path.name, sha256=cache.add([model_path.read_bytes()]))],
        inputs_sha256=cache.add([inputs.getvalue()]),
        settings=Settings(backend=backend, threads=1, accelerator=accelerator, options_json=json.dumps(options)),
    )
    steps = [Step(phase=phase, timeout_s=300) for phase in ("start", "load", "prepare")]
    steps += [
        Step(phase="first_run", timeout_s=300, keep_outputs=True),
        Step(phase="warmup", timeout_s=300, repeat=Repeat(min_runs=5, max_runs=10**6, min_time_s=1)),
        Step(phase="execute", timeout_s=300, repeat=Repeat(min_runs=5, max_runs=10**6, min_time_s=TIMED_S)),
        Step(phase=last, timeout_s=300, repeat=Repeat(max_runs=10)),
    ]
    if last != "describe":
        del steps[4:6]
    scratch = Path(tempfile.mkdtemp(dir=folder))
    runner = RoundRunner(Round(id="gpu", workers=[worker], steps=steps), {"default": sys.executable}, cache, scratch)
    with HostLock(folder / "lock").hold(exclusive=True) as descriptor:
        report = runner.run(descriptor, scratch)
    assert not report.HasField("failure"), f"{report.failure}\n{report.logs[0]}"
    return {each.phase: each for each in report.observations}, read_tensors(scratch / "outputs-3")[0].array


def independent(module, images, tf32):
    """The eager model's median in ms and mean power in W, over the same region: host memory to host memory."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    timer = Timer("module(images.cuda()).cpu()", globals={"module": module, "images": images})
    timer.blocked_autorange(min_run_time=1.5)
    watts, done = [], threading.Event()

    def poll():
        while not done.wait(0.1):
            watts.append(pynvml.nvmlDeviceGetPowerUsage(pynvml.nvmlDeviceGetHandleByIndex(0)) / 1000)

    threading.Thread(target=poll).start()
    median_ms = timer.blocked_autorange(min_run_time=TIMED_S).median * 1000
    done.set()
    return median_ms, np.mean(watts)


def main(folder):
    pynvml.nvmlInit()
    torch.set_grad_enabled(False)
    hardware = Environments({}).describe({}).hardware
    print(list(hardware.gpus), "driver", hardware.gpu_driver, "torch", torch.__version__)
    model, images = torchvision.models.resnet50().eval(), torch.rand(32, 3, 224, 224)
    expected = model(images).numpy()
    torch.jit.trace(model, images).save(folder / "m.pt")
    torch.export.save(torch.export.export(model, (images,)), folder / "m.pt2")
    torch.set_num_threads(1)
    for (backend, name), tf32 in product((("torchscript", "m.pt"), ("torch", "m.pt2")), (False, True)):
        seen, output = run_round(folder, backend, folder / name, images, {"allow_tf32": tf32}, "describe")
        their_ms, their_w = independent(model.cuda(), images, tf32)
        actual = seen["describe"].actual
        (gpu,) = (gpu for gpu in seen["execute"].sensors.gpus if gpu.uuid == actual.gpu_uuid)
        mean_w = gpu.energy_j / seen["execute"].sensors.duration_s
        print(
            f"{backend} {actual.precision} on {actual.accelerator}:",
            f"{np.median(np.frombuffer(seen['execute'].samples_ns, '<i8')) / 1e6:.2f} ms (Timer {their_ms:.2f}),",
            f"{mean_w:.0f} W (polled {their_w:.0f}), {gpu.worker_memory_bytes >> 20} MiB,",
            f"error against the CPU {np.abs(output - expected).max() / np.abs(expected).max():.1e}",
        )
        kernels = run_round(folder, backend, folder / name, images, {"allow_tf32": tf32}, "profile")[0][
            "profile"
        ].kernels
        print(
            f"  profile: {len(kernels)} kernels on {sorted({kernel.accelerator for kernel in kernels})},",
            f"{sum(kernel.time_ns for kernel in kernels) / 1e6:.2f} ms,",
            f"{sum(kernel.flops for kernel in kernels) / len(images) / 1e9:.2f} GFLOPs an image",
        )
        if not tf32:
            census = run_round(folder, backend, folder / name, images, {}, "census", "cpu")[0]["census"].census
            print(f"  census: {census.params} parameters, {census.flops / len(images) / 1e9:.2f} GFLOPs an image")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
