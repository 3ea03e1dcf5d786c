"""Which devices a sweep selects."""

import pytest

from benchfarm.plan.selection import Selection
from benchfarm.rpc.coordinator_pb2 import Device, DeviceStatus
from benchfarm.spec.document import Document
from benchfarm.spec.errors import BadInput
from benchfarm.spec.sweep import Sweep

DEVICES = [
    Device(name=name, labels=labels.split(), status=DeviceStatus(is_open=is_open, queued_jobs=queued))
    for name, labels, is_open, queued in [
        ("orin-01", "orin jetpack-6", False, 0),
        ("orin-02", "orin jetpack-6", True, 7),
        ("orin-03", "orin jetpack-6", True, 0),
        ("orin-04", "orin jetpack-5", True, 0),
        ("pi5-01", "pi", True, 0),
        ("7", "", True, 0),
    ]
]


def selected(farm, text):
    document = Document.load(farm.write(f"models: m.onnx\ndevices: {text}\n", "s.yaml"), "sweep")
    with document.locating():
        return " ".join(each.name for each in Selection(DEVICES).select(document.validate(Sweep).devices, ("devices",)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("all", "orin-01 orin-02 orin-03 orin-04 pi5-01 7"),
        ("[pi5-*, jetpack-5, 7]", "orin-04 pi5-01 7"),
        ("{all: [orin, jetpack-6], not: orin-03}", "orin-01 orin-02"),
        ("{not: [orin, rock-*]}", "pi5-01 7"),
        ("{all: jetpack-6, count: 1}", "orin-03"),
        ("{all: jetpack-6, count: 2}", "orin-02 orin-03"),
        ("[{all: orin, count: 1}, pi]", "orin-03 pi5-01"),
    ],
)
def test_a_selector_takes_free_devices_first(farm, text, expected):
    assert selected(farm, text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{all: orin, not: orin-3}", 's.yaml:2, devices.not\n  Did you mean "orin-03"?'),
        ("{all: [orin, pi]}", "no device meets all of this"),
        ("{all: pi, count: 2}", "2 devices are asked for, and 1 match"),
        ("{count: 0}", 'count cannot be "0"'),
        ("{any: pi}", "The keys here are: all, not, count."),
    ],
)
def test_a_selector_that_cannot_be_met_is_refused(farm, text, expected):
    with pytest.raises(BadInput) as caught:
        selected(farm, text)

    assert expected in str(caught.value)
