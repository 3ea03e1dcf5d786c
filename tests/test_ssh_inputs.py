"""What `farm agent` reads and refuses before it logs in anywhere."""

import pytest

from benchfarm.api.agents import entries_of
from benchfarm.api.request import load_inventory
from benchfarm.fleet.ssh_config import real_host
from support import ROOT


@pytest.mark.parametrize("kind", ["jetson", "x86-gpu", "raspberry-pi", "rockchip"])
def test_an_example_inventory_loads(kind):
    path = ROOT / f"inventories/{kind}.yaml"

    entries = entries_of(load_inventory(path), path)

    assert len(entries) > 1 and all(each.backends for each in entries.values())


@pytest.mark.parametrize(
    ("install", "arguments", "said"),
    [
        ("tflite", "install bord", 'Did you mean "board"?'),
        ("tflite", "upgrade desk", '"desk" has `host: local`'),
        ("coreml", "install", 'the backend "coreml"\n  at lab.yaml:4, devices.board.install'),
        ("--index-url=x", "install", '"--index-url=x" is nothing to install'),
        ("torch.whl", "install", '"torch.whl" is not named as a wheel is'),
        ("a-1-py3-none-any.whl", "install", "there is no wheel at"),
        ("tflite", "bundle", "a bundle is for one platform"),
        ("tflite", "bundle --arch aarch64", "needs --arch and --python"),
        ("tflite", "bundle --arch armv7l --python 3.11", "no wheels for armv7l"),
        ("tflite", "bundle --arch aarch64 --python 3.6", "Python 3.8 or newer"),
        ("tflite", "bundle --arch aarch64 --python three", "is not a version"),
        ("tflite", "bundle board --out no/such.tar.gz", "cannot write no/such.tar.gz"),
    ],
)
def test_bad_input_is_refused_with_its_mend(farm, install, arguments, said):
    lines = f"devices:\n  board:\n    host: 127.0.0.1\n    install: ['{install}']\n  desk: {{host: local}}\n"
    farm.write(lines, "lab.yaml")

    done = farm.run("agent", *arguments.split(), "-i", "lab.yaml", status=2)

    assert said in done.stderr and done.stdout == ""


def test_an_alias_is_found_through_an_include(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").write_text("Include lab\n")
    (tmp_path / ".ssh/lab").write_text("Host pi*\n  HostName %h.lab.example\n")

    assert (real_host("pi5"), real_host("orin")) == ("pi5.lab.example", "orin")
