"""Reading results: commands, formats, gates and exit statuses."""

import csv
import io
import json
import os
import pty
import statistics
import subprocess
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml

import benchfarm
from benchfarm.models.samples import SAMPLES, as_onnx
from builders import scale_model
from support import FARM, PLANTED_ENV, QUICK, ROOT, planted

HOSTILE = "=cmd|<b>x</b>\x1b[2J*é"


@pytest.fixture(scope="module")
def mixed(lab):
    """One job each that is ok, failed and unsupported."""
    sweep = {
        "name": "mixed",
        "models": {"path": "tiny.onnx", "name": HOSTILE},
        "backends": ["onnxruntime", planted("broken", fault="fail"), "tflite"],
        "measure": {"trials": 2, "runs": 70},
        "gates": ["fps > 0", {"require": "fps > 0", "where": "backend.name == planted"}],
    }
    return lab.submit(sweep, "--tag", "branch=a=b", "--save", "junit=saved/run.xml", status=1)


def test_a_run_is_found_by_prefix_name_and_tag(lab, mixed):
    for reference in (mixed["run"]["id"][:6], "mixed", "tag:branch=a=b"):
        assert lab.json("results", reference) == mixed
    assert 'Did you mean "mixed"?' in lab.run("results", "mixd", status=2).stderr
    listed = next(run for run in lab.json("runs") if run["id"] == mixed["run"]["id"])
    assert listed["jobs"] == {"ok": 1, "failed": 1, "unsupported": 1}


def test_the_document_fits_its_schema_and_leaves_the_unmeasured_null(lab, mixed):
    jsonschema.validate(mixed, json.loads(lab.run("schema", "run").stdout))
    ok = mixed["results"][0]

    assert mixed["schema"] == 1
    assert ok["latency_ms"]["min"] <= ok["latency_ms"]["median"] <= ok["latency_ms"]["p95"] <= ok["latency_ms"]["max"]
    assert [ok["latency_ms"]["p99"], ok["power"], ok["accuracy"], ok["memory_mib"]["accelerator"]] == [None] * 4
    assert (ok["device"]["price"], ok["device"]["labels"][0]) == (499, "desk")
    assert lab.json("show", ok["job"]) == ok


def test_the_examples_fit_their_schemas(lab):
    for kind, pattern in (("sweep", "examples/*.yaml"), ("inventory", "inventories/*.yaml")):
        validator = jsonschema.Draft202012Validator(json.loads(lab.run("schema", kind).stdout))
        examples = [yaml.safe_load(path.read_text()) for path in ROOT.glob(pattern)]
        assert examples
        for example in examples:
            validator.validate(example)
            assert not validator.is_valid({**example, "typo": 1})


def test_users_text_stays_text_in_every_format(lab, mixed):
    shown = {name: lab.run("results", "mixed", "--format", name).stdout for name in ("table", "csv", "markdown")}
    shown["show"] = lab.run("show", mixed["results"][1]["job"]).stdout

    assert not any("\x1b" in text for text in shown.values())
    rows = list(csv.DictReader(io.StringIO(shown["csv"])))
    assert rows[0]["model"].startswith("'=cmd")
    assert [row["latency_ms.median"] for row in rows] == [str(mixed["results"][0]["latency_ms"]["median"]), "", ""]
    assert "<b>" not in shown["markdown"]
    assert len({line.replace("\\|", "").count("|") for line in shown["markdown"].splitlines() if line[:1] == "|"}) == 1


def test_junit_has_a_case_for_each_job_gate_and_gap(lab, mixed):
    suite = ElementTree.parse(lab.folder / "saved/run.xml").find("testsuite")

    outcomes = [[child.tag for child in case if child.tag != "system-out"] for case in suite]

    assert outcomes == [[], ["failure"], ["skipped"], ["failure"], [], ["failure"]]
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("6", "3", "1")


@pytest.mark.parametrize(
    ("sweep", "status"),
    [
        ({"gates": "latency_ms.median < 1e6 and device.labels has desk"}, 0),
        ({"gates": "latency_ms.median < 1e-9"}, 1),
        ({"gates": "power.mean_w < 100"}, 1),
        ({"gates": {"require": "fps > 0", "where": "model.name == other"}}, 1),
        ({"backends": {"name": "onnx", "precision": ["fp32", "int8"]}}, 0),
        ({"backends": ["onnx", "tflite"]}, 1),
        ({"backends": "tflite"}, 1),
    ],
)
def test_exit_statuses(lab, sweep, status):
    document = lab.submit({"models": "tiny.onnx", **sweep}, status=status)

    assert lab.json("results", document["run"]["id"], status=0) == document


def test_a_percentile_in_a_gate_raises_the_counts_of_the_jobs_it_selects(lab):
    sweep = {
        "models": "tiny.onnx",
        "backends": [planted("gated", run_ms=2), planted("free", run_ms=2)],
        "measure": {"trials": 1},
        "gates": {"require": "latency_ms.p99 < 1e6", "where": "backend.label == gated"},
    }

    gated, free = (result["latency_ms"] for result in lab.submit(sweep)["results"])

    assert (gated["runs"], free["p99"]) == (662, None)


def test_a_job_too_slow_for_its_percentile_does_not_slip_through_a_gate(lab):
    sweep = {
        "models": "tiny.onnx",
        "backends": ["onnxruntime", planted("slow", run_ms=100)],
        "measure": {"trials": 1, "max_time_s": 1},
        "gates": "latency_ms.p90 < 50",
    }

    document = lab.submit(sweep, status=1)

    assert document["gates"][0]["failing_jobs"] == [document["results"][1]["job"]]


def test_bench_options_form_axes_and_each_is_a_column(lab):
    options = ["--threads", "1", "--threads", "2", "--dim", "batch=1", "--dim", "batch=3", "--set", "measure.trials=1"]

    header, *rows = (line.split() for line in lab.run("bench", "tiny.onnx", *options).stdout.splitlines()[:5])

    columns = [header.index("batch"), header.index("threads")]
    assert [[row[column] for column in columns] for row in rows] == [["1", "1"], ["1", "2"], ["3", "1"], ["3", "2"]]
    assert "threads 2" in lab.run("show", "4").stdout


def test_the_model_card(lab, tmp_path):
    (tmp_path / "net.onnx").write_bytes(as_onnx(SAMPLES["large"]))
    sweep = {"models": tmp_path / "net.onnx", "backends": {"threads": [1, 2]}}
    document = lab.submit(sweep, "--save", f"profile={tmp_path / 'card.md'}")

    header, _, row = ([cell.strip() for cell in line.split("|")[1:-1]] for line in (tmp_path / "card.md").open())

    speeds = [f"Speed local onnxruntime threads={threads} (ms)" for threads in (1, 2)]
    assert header == ["Model", "size (pixels)", "mAP 50-95", *speeds, "params (M)", "FLOPs (B)"]
    assert row[:3] + row[5:] == ["net", "224", "-", "0.411", "0.371"]
    mean, plus_minus, _, verdict = row[3].split()
    assert float(mean) == pytest.approx(document["results"][0]["latency_ms"]["clipped_mean"], rel=0.01)
    assert (plus_minus, verdict) == ("±", "(noisy)")


def test_the_one_report(lab, mixed):
    text = lab.run("results", "mixed", "--format", "one-csv").stdout

    ok, failed, _ = csv.DictReader(io.StringIO(text))

    assert text.startswith(
        "Model,Backend,ModelLoad_Time,Prepare_Time,Execute_Time_Min,Execute_Time_Max,Execute_Time_Mean,ModelLoad_RSS,"
        "Prepare_RSS,Execute_RSS,Peak_RSS,ModelLoad_HWM,Prepare_HWM,Execute_HWM,Peak_HWM,ModelLoad_PSS,Prepare_PSS,"
        "Execute_PSS,Peak_PSS\n"
    )
    result = mixed["results"][0]
    assert float(ok["Execute_Time_Mean"]) == result["latency_ms"]["mean"]
    assert int(ok["Execute_PSS"]) == result["memory_mib"]["execute"]["pss"] * 1024
    assert (failed["Backend"], failed["Execute_Time_Mean"]) == ("broken", "")


def test_samples_are_every_run_and_give_the_reported_median(lab):
    (result,) = lab.submit({"models": "tiny.onnx", "measure": {"trials": 2, "warmup": 3, "runs": 4}})["results"]

    samples = lab.json("show", result["job"], "--samples")

    assert [each["phase"] for each in samples] == (["first_run"] + ["warmup"] * 3 + ["execute"] * 4) * 2
    counted_ms = [each["ms"] for each in samples if each["counted"]]
    assert statistics.median(counted_ms) == pytest.approx(result["latency_ms"]["median"])
    assert len(lab.run("show", result["job"], "--samples").stdout.splitlines()) == 17


def test_a_repro_folder_runs_with_no_coordinator_and_holds_no_secret(lab, tmp_path):
    (result,) = lab.submit({"models": "tiny.onnx", "backends": planted("p", run_ms=5)})["results"]
    lab.run("show", result["job"], "--repro", tmp_path / "repro")
    command = [FARM.with_name("farm-agent"), "run", tmp_path / "repro"]

    without = subprocess.run(command, env={"FARM_LOCK_FILE": tmp_path / "lock"}, capture_output=True, text=True)
    report = json.loads(subprocess.check_output(command, env={**lab.env, **PLANTED_ENV}))

    assert (without.returncode, "PYTHONPATH" in without.stderr) == (2, True)
    assert PLANTED_ENV["PYTHONPATH"] not in (tmp_path / "repro/round.json").read_text()
    (timed,) = (each for each in report["observations"] if each["phase"] == "execute")
    assert len(timed["samples_ns"]) == 3
    assert min(timed["samples_ns"]) >= 5e6


def test_the_agent_probes_with_no_coordinator():
    capabilities = json.loads(subprocess.check_output([FARM.with_name("farm-agent"), "probe"]))

    assert capabilities["hardware"]["cores"] >= 1
    assert capabilities["environments"][0]["backends"][0]["package"] == "onnxruntime"


def test_devices_and_backends(lab):
    (device,) = lab.json("devices")
    usable = {each["name"] for each in lab.json("backends") if not each["problem"]}

    assert set(device["backends"]) == usable == {"onnxruntime", "tflite", "torch", "torchscript", "planted"}
    assert device["cpu"] in lab.run("devices").stdout


def test_a_terminal_gets_live_progress(lab):
    ours, theirs = pty.openpty()
    lab.env["TERM"] = "xterm"

    process = lab.start("bench", "tiny.onnx", "--format", "json", stderr=theirs)

    assert json.loads(process.communicate()[0])["results"][0]["status"] == "ok"
    drawn = os.read(ours, 1 << 16).decode()
    assert "trial 3" in drawn
    assert "\x1b[2K" in drawn


def test_the_python_api_takes_a_dict_or_a_path(farm, monkeypatch):
    for name in ("FARM_HOME", "FARM_LOCK_FILE"):
        monkeypatch.setenv(name, farm.env[name])
    path = scale_model(farm.folder / "m.onnx")
    inventory = {"devices": {"desk": {"host": "local"}}}

    from_dict = benchfarm.submit({"models": [{"path": path, "dims": {"batch": (1, 2)}}], "measure": QUICK}, inventory)
    from_path = benchfarm.submit(farm.write({"models": "m.onnx", "measure": QUICK}))

    assert [(result.device.name, result.batch) for result in from_dict.results] == [("desk", 1), ("desk", 2)]
    assert from_path.model_dump() == farm.json("results")
    assert farm.processes() == []
    with pytest.raises(benchfarm.BadInput, match='Did you mean "models"'):
        benchfarm.submit({"modles": path})
