"""Each adapter does as it is asked or says that it did not."""

import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch

from builders import matmul_model, onnx_model, tflite_matmul, tflite_subtraction, torch_models
from support import by_axis, has_board_environment, planted, require, wait_until


@pytest.fixture(params=["onnxruntime", "tflite", "tflite-runtime", "torchscript", "torch"])
def matmul(request, tmp_path):
    """A large matrix product for one runtime, and that runtime's entry of `backends`."""
    if request.param == "onnxruntime":
        return matmul_model(tmp_path / "m.onnx", 512), {"name": "onnxruntime"}
    if request.param == "tflite-runtime":
        require(has_board_environment(), "the environment with tflite-runtime that `make test` builds")
        return tflite_matmul(tmp_path / "m.tflite", 512), {"name": "tflite", "environment": "board"}
    if request.param == "tflite":
        return tflite_matmul(tmp_path / "m.tflite", 512), {"name": "tflite"}
    paths = torch_models(tmp_path, "m", torch.nn.Linear(512, 512), torch.ones(512, 512))
    return paths[request.param == "torch"], {"name": request.param}


def test_each_adapter_reports_what_ran(lab, matmul):
    path, backend = matmul

    results = by_axis(lab.submit({"models": path, "backends": {**backend, "threads": [1, 2]}}), "threads")

    for threads, result in results.items():
        assert result["backend"]["actual"] == {"precision": "fp32", "threads": threads, "accelerator": "cpu"}
        assert result["backend"]["version"][0].isdigit()
        assert result["outputs"][0]["shape"] == [512, 512]
        assert (result["backend"]["package"] == "tflite-runtime") == ("environment" in backend)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_thread_count_reaches_the_runtime(lab, matmul, threads):
    """By each thread's CPU time, which does not depend on how busy the machine is."""
    path, backend = matmul
    sweep = {"models": path, "backends": {**backend, "threads": threads}, "measure": {"trials": 1, "min_time_s": 200}}
    submit = lab.start("submit", lab.write(sweep))

    def cpu_times_s():
        workers = lab.processes("bootstrap.py")
        return [thread.user_time for worker in workers for thread in worker.threads()]

    wait_until(lambda: sum(cpu_times_s()) > (6 if "torch" in backend["name"] else 1.5), 120)
    times_s = cpu_times_s()
    submit.terminate()
    lab.finish(submit, 130)
    wait_until(lambda: not lab.processes("bootstrap.py"))

    assert sum(time_s > 0.25 for time_s in times_s) == threads, times_s


def test_no_fp32_time_appears_under_an_fp16_label(lab, tmp_path):
    paths = [matmul_model(tmp_path / "fp32.onnx", 8), tflite_matmul(tmp_path / "weights16.tflite", 8, "float16")]

    results = lab.submit({"models": paths, "backends": {"precision": ["fp32", "fp16"]}})["results"]

    assert [result["status"] for result in results] == ["ok", "unsupported"] * 2
    assert [result["latency_ms"] for result in results[1::2]] == [None, None]
    assert "cannot lower it to fp16" in results[1]["error"]["message"]
    assert "computes this model in fp32" in results[3]["error"]["message"]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="ONNX Runtime has fp16 convolutions on ARM")
def test_the_compute_type_is_recorded_apart_from_the_input_type(lab, tmp_path):
    text = "(float16[1, 2, 8, 8] x) => (float16[] y) { y = Conv(x, w) }"
    path = onnx_model(tmp_path / "m.onnx", text, {"w": np.ones((2, 2, 3, 3), np.float16)})

    (result,) = lab.submit({"models": path})["results"]

    assert (result["inputs"][0]["dtype"], result["backend"]["actual"]["precision"]) == ("float16", "fp32")


def test_lower_precisions_are_recognised(lab, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(matmul_model(tmp_path / "source.onnx", 64), tmp_path / "int8.onnx")
    half = torch_models(tmp_path, "bf16", torch.nn.Linear(4, 4).bfloat16(), torch.ones(1, 4).bfloat16())

    results = lab.submit({"models": [tmp_path / "int8.onnx", *half]})["results"]

    assert [result["backend"]["actual"]["precision"] for result in results] == ["int8", "bf16", "bf16"]


def test_a_setting_that_did_not_take_effect_gives_no_latency(lab):
    backends = [
        {**planted("one-thread", claim_threads=1), "threads": 4},
        planted("elsewhere", claim_accelerator="npu:0"),
    ]

    results = lab.submit({"models": "tiny.onnx", "backends": backends}, status=1)["results"]

    outcomes = [(result["status"], result["error"]["kind"], result["latency_ms"]) for result in results]
    assert outcomes == [("unsupported", "unsupported", None), ("failed", "fallback", None)]


def test_options_reach_the_runtime(lab, tmp_path):
    backends = [{"name": "tflite", "label": f"xnnpack-{on}", "options": {"xnnpack": on}} for on in ("on", "off")]

    results = lab.submit({"models": tflite_subtraction(tmp_path / "m.tflite"), "backends": backends})["results"]

    assert ["XNNPACK" in lab.run("logs", result["job"]).stdout for result in results] == [True, False]


def test_exported_programs_with_keywords_constants_and_dynamic_dimensions(lab, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, *, shift, times):
            return {"y": x * times + shift[::2]}

    batch = torch.export.Dim("batch", max=64)
    shapes = {"x": {0: batch}, "shift": {0: 2 * batch}, "times": None}
    program = torch.export.export(
        Model(), (torch.ones(2, 3),), {"shift": torch.ones(4, 3), "times": 3}, dynamic_shapes=shapes
    )
    torch.export.save(program, tmp_path / "m.pt2")

    (result,) = lab.submit({"models": {"path": tmp_path / "m.pt2", "dims": {"batch": 5}}})["results"]

    inputs, outputs = lab.tensors(result)
    assert (inputs["x"].shape, inputs["shift"].shape) == ((5, 3), (10, 3))
    np.testing.assert_allclose(outputs["output.y"], inputs["x"] * 3 + inputs["shift"][::2], rtol=1e-6)


def test_imgsz_resizes_traced_and_scripted_modules(lab, tmp_path):
    torch.jit.trace(torch.nn.Conv2d(3, 2, 1), torch.ones(1, 3, 8, 8)).save(tmp_path / "traced.pt")
    torch.jit.script(torch.nn.Conv2d(3, 2, 1)).save(tmp_path / "scripted.pt")

    results = lab.submit({"models": {"path": tmp_path, "imgsz": "16x24"}})["results"]

    assert [result["outputs"][0]["shape"] for result in results] == [[1, 2, 16, 24]] * 2


def test_pickled_code_runs_only_with_trust(lab, tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    clean = torch_models(tmp_path, "clean", torch.nn.Linear(2, 2), torch.ones(1, 2))[1]
    payload = io.BytesIO()
    torch.save(((Marks(),), {}), payload, pickle_module=pickle)
    with zipfile.ZipFile(clean) as source, zipfile.ZipFile(tmp_path / "m.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, payload.getvalue() if "sample_inputs" in name else source.read(name))

    (result,) = lab.submit({"models": tmp_path / "m.pt2"}, status=1)["results"]
    assert "trust: true" in result["error"]["message"]
    assert not (tmp_path / "ran").exists()

    lab.start("submit", lab.write({"models": {"path": tmp_path / "m.pt2", "trust": True}})).communicate()
    assert (tmp_path / "ran").exists()


def test_files_that_are_not_whole_models_fail_alone_with_their_cause(lab, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(matmul_model(tmp_path / "cut.onnx", 64).read_bytes()[:-5000])
    (tmp_path / "short.tflite").write_bytes(tflite_matmul(tmp_path / "short.tflite", 64).read_bytes()[:-5000])
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "empty.tflite").touch()
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "checkpoint.pt")

    results = by_axis(lab.submit({"models": [tmp_path, "tiny.onnx"]}, status=1), "model")

    assert results.pop("tiny")["status"] == "ok"
    assert "torch.export.save" in results.pop("checkpoint")["error"]["message"]
    assert {(result["error"]["kind"], result["error"]["phase"]) for result in results.values()} == {("model", "load")}
    assert "git lfs pull" in results["pointer"]["error"]["message"]
