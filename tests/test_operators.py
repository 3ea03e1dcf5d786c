"""Layers, parameters, FLOPs and per-operator profiles, against figures that were worked out another way."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from ai_edge_litert import schema_py_generated as tflite
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchfarm.models.samples import TfliteGraph
from benchfarm_agent.backends import registry, tflite_verify
from benchfarm_agent.backends.base import BackendError, Kernel, Settings
from benchfarm_agent.operators import kernels
from benchfarm_agent.worker.tensors import Tensor
from builders import onnx_model, tflite_matmul, torch_models
from support import BOARD_PYTHON, PUBLIC_MODELS, ROOT, has_board_environment, require

BACKENDS = {".onnx": "onnxruntime", ".tflite": "tflite", ".bin": "tflite", ".pt": "torchscript", ".pt2": "torch"}
RANDOM = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Adapters change their process, which is meant to be a worker."""
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    with torch.enable_grad():
        yield
    torch.set_num_threads(threads)


def values(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def public(name):
    require((PUBLIC_MODELS / name).exists(), f"the public model {name}")
    return PUBLIC_MODELS / name


def ran(path, inputs, signature=None, threads=1, **options):
    backend = registry.load(BACKENDS[path.suffix])(Settings(threads, "cpu", options, signature, trust=True))
    backend.start()
    backend.load(path)
    for _ in range(2):
        backend.prepare([Tensor.of(name, np.array(array)) for name, array in inputs.items()])()
    return backend


def heavy(profile):
    return [kernel.flops for kernel in profile if kernel.flops]


class Forward(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def both_torch(tmp_path, module, x):
    return [ran(path, {"x": x}) for path in torch_models(tmp_path, "m", module, torch.tensor(x))]


# A batch of 2: a 3×3 convolution from 3 to 6 channels at 8×8, with a batch norm; a depthwise one; a transposed
# one to 4 channels at 16×16; a mean; a dense layer to 5.
NET_PARAMS = (6 * 27 + 6) + 6 * 9 + 6 * 4 * 4 + (4 * 5 + 5)
NET_FLOPS = [2 * 2 * macs for macs in (64 * 6 * 27, 64 * 6 * 9, 64 * 6 * 16, 4 * 5)]


def onnx_net(folder):
    text = """(float[n, 3, 8, 8] x) => (float[n, 5] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w1)
        b = BatchNormalization(a, scale, shift, mean, variance)
        c = Relu(b)
        d = Conv <pads = [1, 1, 1, 1], group = 6> (c, w2)
        e = ConvTranspose <strides = [2, 2]> (d, w3)
        f = ReduceMean <keepdims = 0> (e, axes)
        y = Gemm <transB = 1> (f, w4, b4)
    }"""
    constants = {name: values(6) ** 2 for name in ("scale", "shift", "mean", "variance")}
    constants |= {"w1": values(6, 3, 3, 3), "w2": values(6, 1, 3, 3), "w3": values(6, 4, 2, 2), "w4": values(5, 4)}
    return onnx_model(folder / "net.onnx", text, {**constants, "b4": values(5), "axes": np.int64([2, 3])})


def tflite_net(folder):
    graph = TfliteGraph()
    x, a, b = (graph.tensor(name, [-1, 8, 8, channels]) for name, channels in zip("xab", (3, 6, 6), strict=True))
    c, d, y = graph.tensor("c", [2, 16, 16, 4]), graph.tensor("d", [-1, 4]), graph.tensor("y", [-1, 5])

    def stored(*arrays):
        return [graph.constant("", array) for array in arrays]

    same = {"padding": tflite.Padding.SAME, "strideW": 1, "strideH": 1}
    graph.operator("CONV_2D", [x, *stored(values(6, 3, 3, 3), values(6))], [a], tflite.Conv2DOptionsT(**same))
    options = tflite.DepthwiseConv2DOptionsT(depthMultiplier=1, **same)
    graph.operator("DEPTHWISE_CONV_2D", [a, *stored(values(1, 3, 3, 6), np.zeros(6, np.float32))], [b], options)
    options = tflite.TransposeConvOptionsT(padding=tflite.Padding.VALID, strideW=2, strideH=2)
    graph.operator("TRANSPOSE_CONV", [*stored(np.int32([2, 16, 16, 4]), values(4, 2, 2, 6)), b], [c], options)
    graph.operator("MEAN", [c, *stored(np.int32([1, 2]))], [d], tflite.ReducerOptionsT())
    graph.operator("FULLY_CONNECTED", [d, *stored(values(5, 4), values(5))], [y], tflite.FullyConnectedOptionsT())
    (folder / "net.tflite").write_bytes(graph.serialize([x], [y]))
    return folder / "net.tflite"


def torch_net(folder):
    body = nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1, bias=False),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Conv2d(6, 6, 3, padding=1, groups=6, bias=False),
        nn.ConvTranspose2d(6, 4, 2, stride=2, bias=False),
    )
    module = Forward(lambda m, x: m.head(m.body(x).mean((2, 3))), body=body, head=nn.Linear(4, 5))
    return torch_models(folder, "net", module, torch.ones(2, 3, 8, 8))


@pytest.fixture(params=["onnx", "onnx unoptimised", "tflite", "tflite without xnnpack", "torchscript", "torch"])
def net(request, tmp_path):
    if "onnx" in request.param:
        level = "disable" if "unoptimised" in request.param else "all"
        return ran(onnx_net(tmp_path), {"x": values(2, 3, 8, 8)}, graph_optimization_level=level)
    if "tflite" in request.param:
        return ran(tflite_net(tmp_path), {"x": values(2, 8, 8, 3)}, xnnpack="without" not in request.param)
    return ran(torch_net(tmp_path)[request.param == "torch"], {"x": values(2, 3, 8, 8)})


def test_one_network_counts_alike_on_every_adapter(net):
    census = net.census()

    assert (census.params, census.flops) == (NET_PARAMS, sum(NET_FLOPS))
    assert census.layers == (5 if net.formats == ("tflite",) else 7)
    assert not (census.is_stateful or census.is_random or census.selects)


def test_a_profile_gives_each_kernel_its_own_flops_and_bytes(net):
    profile = net.profile(3)

    assert heavy(profile) == NET_FLOPS
    assert [k.moved_bytes for k in profile if k.flops][-1] == 4 * (2 * 4 + 5 * 4 + 5 + 2 * 5)
    assert {kernel.accelerator for kernel in profile} == {"cpu"}
    assert all(kernel.time_ns >= 0 for kernel in profile)
    assert len({kernel.name for kernel in profile}) == len(profile) <= 10


def test_a_typical_run_adds_up_a_loop_and_ignores_an_outlier():
    runs = [[Kernel("a", "MatMul", time_ns, "cpu", 10, 4)] * 2 for time_ns in (5, 900, 6)]

    assert kernels.typical(runs) == [Kernel("a", "MatMul", 12, "cpu", 20, 8)]


def test_resnet50():
    path, inputs = public("onnx/light/light_resnet50.onnx"), {"gpu_0/data_0": values(1, 3, 224, 224)}

    census = ran(path, inputs).census()

    # torchvision's counts, less one vector for each batch norm: 26,560 channels in all.
    assert (census.params, census.flops) == (25_557_032 - 26_560, 2 * 4_089_184_256)
    assert sum(heavy(ran(path, inputs).profile(1))) == census.flops


@pytest.mark.parametrize(("name", "dtype"), [("pretrainedResnet", "float32"), ("pretrainedResnet_quant", "int8")])
def test_a_quantised_model_counts_as_its_float_one_at_any_batch(name, dtype):
    path, inputs = public(f"mlperf-tiny/{name}.tflite"), {"x": np.ones((3, 32, 32, 3), dtype)}
    layers = [(32, 27, 16), (32, 144, 16), (32, 144, 16), (16, 144, 32), (16, 288, 32), (16, 16, 32)]
    layers += [(8, 288, 64), (8, 576, 64), (8, 32, 64), (1, 64, 10)]
    flops = [2 * 3 * side**2 * depth * width for side, depth, width in layers]

    census = ran(path, inputs, xnnpack=False).census()

    assert (census.layers, census.flops) == (16, sum(flops))
    assert census.params == sum((depth + 1) * width for _, depth, width in layers)
    assert heavy(ran(path, inputs).profile(1)) == flops


ONNX_CASES = {
    "shared": ("a = MatMul(x, w) v = Identity(w) y = MatMul(a, v)", {"w": values(8, 8)}, 64, 2 * 48 * 8),
    "einsum": ('y = Einsum <equation = "...ij,jk->...ik"> (x, w)', {"w": values(8, 5)}, 40, 6 * 40),
    "three-way einsum": ('y = Einsum <equation = "bij,jk,kl->bil"> (x, w, w)', {"w": values(8, 8)}, 64, None),
    "lstm": ("s, y = LSTM <hidden_size = 5> (x, w, r)", {"w": values(1, 20, 8), "r": values(1, 20, 5)}, 260, 6 * 260),
    "resize": ("a = Resize(x, , s) y = Mul(a, h)", {"s": np.float32([1, 1, 2]), "h": np.float32(0.5)}, 0, 0),
    "lone batch norm": ("y = BatchNormalization(x, a, b, c, d)", {k: values(3) ** 2 for k in "abcd"}, 6, 0),
    "dequantised": (
        "v = DequantizeLinear(w, s, z) y = MatMul(x, v)",
        {"w": np.ones((8, 4), np.int8), "s": np.ones(4, np.float32), "z": np.zeros(4, np.int8)},
        32,
        6 * 32,
    ),
    "dynamic int8": (
        "q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) f = Cast <to = 1> (i) t = Mul(s, u) "
        "y = Mul(f, t)",
        {"w": np.ones((8, 4), np.int8), "u": values(4)},
        32,
        6 * 32,
    ),
}


@pytest.mark.parametrize("case", ONNX_CASES)
def test_onnx_operators(tmp_path, case):
    body, constants, params, macs = ONNX_CASES[case]
    path = onnx_model(tmp_path / "m.onnx", f"(float[2, 3, 8] x) => (float[?, ?, ?] y) {{ {body} }}", constants)

    census = ran(path, {"x": values(2, 3, 8)}).census()

    assert (census.params, census.flops) == (params, macs and 2 * macs)
    assert sum(heavy(ran(path, {"x": values(2, 3, 8)}).profile(1))) == (census.flops or 0)


def test_onnx_attention(tmp_path):
    text = "main (float[2, 3, 5, 4] q, float[2, 3, 7, 4] k) => (float[2, 3, 5, 4] y) { y = Attention(q, k, k) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]> {text}'), tmp_path / "m.onnx")

    census = ran(tmp_path / "m.onnx", {"q": values(2, 3, 5, 4), "k": values(2, 3, 7, 4)}).census()

    assert census.flops == 2 * 2 * (2 * 3 * 5 * 7 * 4)


def test_an_onnx_loop_counts_its_body_for_every_turn(tmp_path):
    text = """(float[4, 4] x) => (float[4, 4] y) {
        y = Loop(turns, , x) <body = step (int64 i, bool go, float[4, 4] a) => (bool on, float[4, 4] b) {
            on = Identity(go)
            b = MatMul(a, w)
        }>
    }"""
    path = onnx_model(tmp_path / "m.onnx", text, {"turns": np.int64(5), "w": values(4, 4)})

    census = ran(path, {"x": values(4, 4)}).census()

    assert (census.params, census.flops) == (16, 5 * 2 * 64)
    profile = ran(path, {"x": values(4, 4)}).profile(3)
    assert heavy(profile) == [5 * 2 * 64]
    assert "Loop" not in [kernel.type for kernel in profile]


@pytest.mark.parametrize(
    ("body", "is_random", "selects"),
    [
        ("y = RandomNormalLike(x)", True, False),
        ("y = Dropout(x, half, yes)", True, False),
        ("y = Dropout(x, half, no)", False, False),
        ("y, i = TopK(x, k)", False, True),
    ],
)
def test_onnx_flags(tmp_path, body, is_random, selects):
    constants = {"half": np.float32(0.5), "yes": True, "no": False, "k": np.int64([4])}
    path = onnx_model(tmp_path / "m.onnx", f"(float[4] x) => (float[4] y) {{ {body} }}", constants)

    census = ran(path, {"x": values(4)}).census()

    assert (census.is_random, census.selects) == (is_random, selects)


TORCH_CASES = {
    "grouped": lambda: Forward(lambda m, x: m.a(x), a=nn.Conv1d(6, 4, 3, groups=2)),
    "einsum": lambda: Forward(lambda m, x: torch.einsum("bij,kj->bik", x, m.w), w=nn.Parameter(torch.ones(5, 8))),
    "tied": lambda: Forward(lambda m, x: m.a(m.a(x)) @ m.a.weight.T, a=nn.Linear(8, 8)),
    "cell": lambda: Forward(lambda m, x: m.a(x[0]), a=nn.GRUCell(8, 5)),
    "upsampled": lambda: Forward(lambda m, x: nn.functional.interpolate(x[None], scale_factor=2, mode="bilinear")),
}


@pytest.mark.parametrize("case", TORCH_CASES)
def test_torch_agrees_with_its_flop_counter(tmp_path, case):
    module, x = TORCH_CASES[case](), values(2, 6, 8)
    with FlopCounterMode(display=False) as counter:
        module(torch.tensor(x))

    for backend in both_torch(tmp_path, module, x):
        census = backend.census()
        assert (census.params, census.flops) == (sum(p.numel() for p in module.parameters()), counter.get_total_flops())


ATTENTION_MACS = 12 * 4 * 64 + 2 * 2 * 6 * 6 * 8
FUSED_CASES = {
    "lstm": (lambda: Forward(lambda m, x: m.a(x)[0], a=nn.LSTM(8, 5, bidirectional=True)), 12 * 2 * 20 * 13),
    "attention": (
        lambda: Forward(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(8, 2, batch_first=True)),
        ATTENTION_MACS,
    ),
    "encoder": (
        lambda: Forward(lambda m, x: m.a(x), a=nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
        ATTENTION_MACS + 12 * 2 * 128,
    ),
}


@pytest.mark.parametrize("has_gradients", [True, False])  # Without, a trace records torch's fused operators.
@pytest.mark.parametrize("case", FUSED_CASES)
def test_torch_fused_operators(tmp_path, case, has_gradients):
    build, macs = FUSED_CASES[case]
    module, x = build().eval(), values(2, 6, 8)
    with torch.set_grad_enabled(has_gradients):
        torch.jit.trace(module, torch.tensor(x), check_trace=False).save("m.pt")
        torch.export.save(torch.export.export(module, (torch.tensor(x),)), "m.pt2")

    for path in (tmp_path / "m.pt", tmp_path / "m.pt2"):
        census = ran(path, {"x": x}).census()
        assert (census.params, census.flops) == (sum(p.numel() for p in module.parameters()), 2 * macs)
        assert not (census.is_random or census.is_stateful)
        assert sum(heavy(ran(path, {"x": x}).profile(1))) == 2 * macs


def test_quantised_torchscript(tmp_path):
    quantized, x = torch.ao.nn.quantized, values(2, 3, 8, 8)

    def forward(m, x):
        features = m.conv(torch.quantize_per_tensor(x, 0.1, 0, torch.quint8)).dequantize().flatten(2)
        return m.lstm(m.dense(m.dense(features)))[0]

    parts = {"dense": quantized.dynamic.Linear(36, 36), "lstm": quantized.dynamic.LSTM(36, 5)}
    torch.jit.trace(Forward(forward, conv=quantized.Conv2d(3, 4, 3), **parts), torch.tensor(x)).save("m.pt")

    census = ran(tmp_path / "m.pt", {"x": x}).census()

    assert census.flops == 2 * (2 * 36 * 4 * 27 + 2 * 8 * 36 * 36 + 8 * 20 * 41)
    assert census.params == (4 * 27 + 4) + (36 * 36 + 36) + (20 * 41 + 40)


def test_an_exported_branch_counts_as_taken(tmp_path):
    module = Forward(lambda m, x: torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x + 1, (x,)))
    torch.export.save(torch.export.export(module, (torch.ones(4, 4),)), "m.pt2")

    counted = [ran(tmp_path / "m.pt2", {"x": np.full((4, 4), sign, np.float32)}).census().flops for sign in (1, -1)]

    assert counted == [128, 0]


@pytest.mark.parametrize(
    ("function", "flags"),
    [
        (lambda m, x: x + m.state.add_(1), (True, False, False)),
        (lambda m, x: x + torch.rand_like(x), (False, True, False)),
        (lambda m, x: nn.functional.dropout(x, 0.5, False), (False, False, False)),
        (lambda m, x: x.topk(2)[0], (False, False, True)),
        (lambda m, x: x.max(0)[1], (False, False, True)),
        (lambda m, x: x.max(0)[0], (False, False, False)),
    ],
)
def test_torch_flags(tmp_path, function, flags):
    module = Forward(function, state=nn.Buffer(torch.zeros(4)))

    for backend in both_torch(tmp_path, module, values(4)):
        census = backend.census()
        assert (census.is_stateful, census.is_random, census.selects, census.params) == (*flags, 0)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(4)

    def forward(self, x):
        change, self.last = x - self.last, x.clone()
        return change


def test_a_scripted_attribute_is_state(tmp_path):
    torch.jit.script(Remembers()).save("m.pt")

    assert ran(tmp_path / "m.pt", {"x": values(4)}).census().is_stateful


def test_a_stateful_tflite_lstm():
    path, inputs = public("litert/trained_lstm.tflite"), {"x": values(1, 28, 28)}

    census = ran(path, inputs).census()

    assert census.is_stateful
    assert census.flops == 2 * (28 * 4 * 20 * (28 + 20) + 560 * 10)
    with pytest.raises(BackendError, match="variable tensors"):
        ran(path, inputs).profile(1)


def test_tflite_fp16_weights_count_once(tmp_path):
    path, inputs = tflite_matmul(tmp_path / "m.tflite", 16, "float16"), {"x": values(16, 16)}

    census = ran(path, inputs).census()

    assert (census.layers, census.params, census.flops) == (1, 256, 2 * 16**3)
    assert heavy(ran(path, inputs).profile(1)) == [2 * 16**3]


@pytest.mark.parametrize("signature", ["add", "sub"])
def test_litert_profiles_the_signature(signature):
    backend = ran(public("litert/multi_signatures.bin"), {"x": values(7)}, signature, xnnpack=False)

    assert [(kernel.type, kernel.moved_bytes) for kernel in backend.profile(1)] == [(signature.upper(), 4 * 15)]


def test_litert_lists_the_body_of_a_loop_and_not_the_loop():
    backend = ran(public("litert/multi_subgraphs_while.bin"), {"x": np.float32(1)}, xnnpack=False)

    assert sorted(kernel.type for kernel in backend.profile(1)) == ["ADD", "ADD", "LESS", "MUL"]


def test_litert_profiles_on_the_threads_of_the_job(tmp_path):
    path = tflite_matmul(tmp_path / "m.tflite", 16)
    backends = [ran(path, {"x": values(16, 16)}, threads=threads) for threads in (1, 4)]
    started = []
    for backend in backends:
        before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
        backend.profile(1)
        started.append(len(set(os.listdir("/proc/self/task")) - before))  # noqa: PTH208

    assert started[0] == 0
    assert started[1] >= 3


def test_litert_cannot_profile_strings():
    backend = ran(public("litert/string_input_model.bin"), {"x": np.array([["a", "b", "c"]])})

    with pytest.raises(BackendError, match="strings") as refusal:
        backend.profile(1)
    assert refusal.value.kind == "unsupported"


LOAD_EACH = """
import json, sys
from pathlib import Path
import numpy as np
from benchfarm_agent.backends import base, tflite, tflite_verify
from benchfarm_agent.worker.tensors import Tensor

tflite_verify._VERIFY += sys.argv[1]
for path in sys.argv[2:]:
    backend = tflite.TfliteBackend(base.Settings(1, "cpu", {}))
    backend.start()
    try:
        backend.load(Path(path))
        backend.prepare([Tensor.of("x", np.ones((2, 8, 8, 3), np.float32))])()
        print(json.dumps(backend.census().flops))
    except base.BackendError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.parametrize("runtime", ["litert", "tflite-runtime", "tflite-runtime without a verifier"])
def test_a_damaged_tflite_file_fails_plainly(tmp_path, runtime):
    require(runtime == "litert" or has_board_environment(), "the environment with tflite-runtime")
    sound = tflite_net(tmp_path)
    data = sound.read_bytes()
    contents = [data[: len(data) * tenths // 10] for tenths in range(10)]
    contents += [b"\xff\xff\xff\x7f" + data[4:], onnx_net(tmp_path).read_bytes()]
    paths = [tmp_path / f"{index}.tflite" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    python = sys.executable if runtime == "litert" else BOARD_PYTHON
    command = [python, "-c", LOAD_EACH, "_absent" if "without" in runtime else "", sound, *paths]

    done = subprocess.run(command, env={"PYTHONPATH": str(ROOT / "agent")}, capture_output=True, text=True, check=True)

    assert list(map(json.loads, done.stdout.splitlines())) == [sum(NET_FLOPS), *[tflite_verify._DAMAGED] * len(paths)]
