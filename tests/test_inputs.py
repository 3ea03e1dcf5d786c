"""Ordinary models are fed with no help, and get exactly what the sweep says."""

import numpy as np
import pytest
import torch

from builders import (
    matmul_model,
    onnx_model,
    scale_model,
    tflite_int8_copy,
    tflite_lookup,
    tflite_subtraction,
    torch_models,
)
from support import QUICK, by_axis

NINE_AND_FOUR = {"a": {"value": 9}, "b": {"value": 4}}


class Subtract(torch.nn.Module):
    def forward(self, b, a):
        return a - b


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 2)

    def forward(self, ids):
        return self.table(ids)


class Doubles(torch.nn.Module):
    def forward(self, x):
        if float(x.max()) > 1:
            raise ValueError("this input was doubled before")
        return x.mul_(2)


def only_output(farm, result):
    (output,) = farm.tensors(result)[1].values()
    return output


def test_models_that_differ_only_in_a_weight_give_their_own_answers(lab):
    answers = []
    for factor in (2, 7):
        path = scale_model(lab.folder / "same-name.onnx", factor)
        (result,) = lab.submit({"models": {"path": path, "inputs": {"x": {"value": 1}}}})["results"]
        answers.append(only_output(lab, result)[0, 0])

    assert answers == [2, 7]


def test_inputs_are_bound_by_name_on_every_runtime(lab, tmp_path):
    paths = [
        onnx_model(tmp_path / "sub.onnx", "(float[1] b, float[1] a) => (float[1] y) { y = Sub(a, b) }"),
        tflite_subtraction(tmp_path / "sub.tflite"),
        *torch_models(tmp_path, "sub", Subtract(), torch.ones(1), torch.ones(1)),
    ]

    results = by_axis(lab.submit({"models": [{"path": path, "inputs": NINE_AND_FOUR} for path in paths]}), "backend")

    answers = {backend: only_output(lab, result).tolist() for backend, result in results.items()}
    assert answers == {"onnxruntime": [5], "tflite": [5], "torchscript": [5], "torch": [5]}


def test_real_values_are_quantised_once_and_clipped(lab, tmp_path):
    path = tflite_int8_copy(tmp_path / "copy.tflite")
    np.save(tmp_path / "real.npy", np.float32([[3, 500]]))
    np.save(tmp_path / "quantised.npy", np.int8([[-4, 127]]))
    sources = [{"value": [3.0, 500.0]}, {"file": tmp_path / "real.npy"}, {"file": tmp_path / "quantised.npy"}]
    models = [{"path": path, "name": f"m{n}", "inputs": {"x": source}} for n, source in enumerate(sources)]

    for result in lab.submit({"models": models})["results"]:
        inputs, outputs = lab.tensors(result)
        assert (inputs["x"].tolist(), outputs["y"].tolist()) == ([[-4, 127]], [[3.0, 68.5]])
        assert result["backend"]["actual"]["precision"] == "int8"


def test_inputs_of_many_types_share_dimensions_and_arrive_unchanged(lab, tmp_path):
    types = {"float": "float32", "float16": "float16", "int64": "int64", "int8": "int8", "uint8": "uint8"}
    types |= {"bool": "bool", "string": "string"}
    values = [", ".join(f"{kind}[batch, length] {side}_{kind}" for kind in types) for side in ("in", "out")]
    body = " ".join(f"out_{kind} = Identity(in_{kind})" for kind in types)
    path = onnx_model(tmp_path / "m.onnx", f"({values[0]}) => ({values[1]}) {{ {body} }}")

    (result,) = lab.submit({"models": {"path": path, "dims": {"batch": 2}}})["results"]

    assert [(each["dtype"], each["shape"]) for each in result["inputs"]] == [(t, [2, 128]) for t in types.values()]
    assert (result["axes"]["length"], result["notes"]) == (128, ["chose length=128; set `dims` to change that"])
    assert result["fps"] == pytest.approx(2000 / result["latency_ms"]["median"])
    inputs, outputs = lab.tensors(result)
    for kind in types:
        assert len(np.unique(inputs[f"in_{kind}"])) > 1
        np.testing.assert_array_equal(inputs[f"in_{kind}"], outputs[f"out_{kind}"], strict=True)


def test_indices_stay_in_range_and_are_the_same_on_every_backend(lab, tmp_path):
    text = "(int64[1, 200] ids) => (float[] y) { flat = Cast<to = 6>(ids) y = Gather(table, flat) }"
    paths = [
        onnx_model(tmp_path / "m.onnx", text, {"table": np.ones((5, 2), np.float32)}),
        *torch_models(tmp_path, "m", Lookup(), (torch.arange(200) % 5)[None]),
        tflite_lookup(tmp_path / "m.tflite", 5),
    ]

    results = lab.submit({"models": paths})["results"]

    assert [set(lab.tensors(result)[0]["ids"].flat) for result in results] == [{0, 1, 2, 3, 4}] * 4
    assert len({result["inputs_sha256"] for result in results[:3]}) == 1


def test_the_seed_decides_the_values_and_a_range_leaves_its_upper_end_out(lab, tmp_path):
    model = {"path": tflite_lookup(tmp_path / "m.tflite", 5), "inputs": {"ids": {"range": [1, 3]}}}

    results = [lab.submit({"models": model, "measure": {**QUICK, "seed": seed}})["results"][0] for seed in (1, 1, 2)]

    assert results[0]["inputs_sha256"] == results[1]["inputs_sha256"] != results[2]["inputs_sha256"]
    assert set(lab.tensors(results[0])[0]["ids"].flat) == {1, 2}


def test_every_kind_of_input_file(lab, tmp_path):
    import onnx

    array = np.arange(8, dtype=np.float32).reshape(2, 4)
    np.save(tmp_path / "x.npy", np.asfortranarray(array.astype(np.float64)))
    np.savez(tmp_path / "x.npz", other=array * 0, x=array)
    onnx.save_tensor(onnx.numpy_helper.from_array(array), tmp_path / "x.pb")
    array.tofile(tmp_path / "x.bin")
    sources = {name: {"file": tmp_path / f"x.{name}"} for name in ("npy", "npz", "pb", "bin")}
    sources["bin"]["shape"] = [2, 4]

    document = lab.submit(
        {"models": [{"path": "tiny.onnx", "name": n, "inputs": {"x": s}} for n, s in sources.items()]}
    )

    assert [only_output(lab, result).tolist() for result in document["results"]] == [(array * 2).tolist()] * 4


def test_a_model_an_input_and_an_output_over_4_mib_with_a_side_file(lab, tmp_path):
    path = matmul_model(tmp_path / "elsewhere/big.onnx", 1280, save_as_external_data=True, location="big.weights")
    weights = np.fromfile(path.with_name("big.weights"), np.float32).reshape(1280, 1280)
    before = {each: each.read_bytes() for each in path.parent.iterdir()}

    (result,) = lab.submit({"models": path})["results"]

    inputs, outputs = lab.tensors(result)
    assert min(result["model"]["size_bytes"], inputs["x"].nbytes, outputs["y"].nbytes) > 6 << 20
    np.testing.assert_allclose(outputs["y"], inputs["x"] @ weights, rtol=1e-4)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before


def test_a_model_that_writes_to_its_input_gets_the_same_data_every_run(lab, tmp_path):
    torch.jit.script(Doubles()).save(tmp_path / "m.pt")

    (result,) = lab.submit({"models": {"path": tmp_path / "m.pt", "inputs": {"x": {"shape": [50]}}}})["results"]

    inputs, outputs = lab.tensors(result)
    np.testing.assert_array_equal(outputs["output"], inputs["x"] * 2)


def test_fps_counts_a_first_axis_only_where_it_is_a_batch(lab, tmp_path):
    expected = {"8, 3, 4, 4": 8, "8, 10": 8, "16000": 1, "50, 1, 4": None, "3, 32, 32": None, "T, 1, 4": None, "?": 1}
    for index, shape in enumerate(expected):
        onnx_model(tmp_path / f"m{index}.onnx", f"(float[{shape}] x) => (float[] y) {{ y = Relu(x) }}")
    told = {"path": tmp_path / "m4.onnx", "name": "told", "batch": 1}

    results = lab.submit({"models": [tmp_path, told]})["results"]

    assert [result["batch"] for result in results] == [*expected.values(), 1]
    assert [result["fps"] is None for result in results] == [result["batch"] is None for result in results]
    assert "set `batch`" in results[3]["notes"][-1]


def test_what_cannot_be_guessed_names_the_input_and_the_key(lab, tmp_path):
    onnx_model(tmp_path / "shape.onnx", "(int64[2] size) => (float[] y) { y = ConstantOfShape(size) }")
    torch.jit.script(Doubles()).save(tmp_path / "scripted.pt")
    # Nothing in this graph shows that the input must not be zero.
    text = "(int64[99] n) => (float[] y) { k = Sign(n) r = ReduceMin(k) s = Sub(r, two) y = Gather(table, s) }"
    onnx_model(tmp_path / "hidden.onnx", text, {"two": np.int64(2), "table": np.ones(1, np.float32)})

    results = by_axis(lab.submit({"models": [tmp_path, "tiny.onnx"]}, status=1), "model")

    assert results["tiny"]["status"] == "ok"
    assert [results[name]["error"]["kind"] for name in ("shape", "scripted")] == ["input", "input"]
    for name, key in (("shape", "inputs.size.value"), ("scripted", "inputs.x.shape"), ("hidden", "inputs.n")):
        assert f"set {key}" in results[name]["error"]["message"]
