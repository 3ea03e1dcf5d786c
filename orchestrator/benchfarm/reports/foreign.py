"""Tables in the shapes that other tools print."""

from benchfarm.reports.text import Cell, Table, csv_text, number
from benchfarm.spec.result import Result, RunDocument, is_setting

_ONE_PHASES = {"ModelLoad": "load", "Prepare": "prepare", "Execute": "execute"}
_ONE_MEMORY = ("RSS", "HWM", "PSS")


def model_card(document: RunDocument) -> str:
    """A row for each model and shape, and a speed column for each device and backend setting."""
    rows: dict[tuple[str, str], dict[str, Result]] = {}
    for result in document.results:
        rows.setdefault((_model_title(result), _image_size(result)), {})[
            f"{result.device.name} {_backend_title(result)}"
        ] = result
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    header = [
        "Model",
        "size (pixels)",
        "mAP 50-95",
        *(f"Speed {name} (ms)" for name in columns),
        "params (M)",
        "FLOPs (B)",
    ]
    table = Table(header, numeric=header[1:])
    for (title, size), row in rows.items():
        params = next((each.model.params / 1e6 for each in row.values() if each.model.params is not None), None)
        gflops = next((each.model.gflops for each in row.values() if each.model.gflops is not None), None)
        speeds = [_speed(row[column]) if column in row else "-" for column in columns]
        table.rows.append([title, size, "-", *speeds, number(params), number(gflops)])
    return table.markdown()


def _speed(result: Result) -> str:
    latency = result.latency_ms
    if latency is None:
        return result.status
    if result.paced and result.paced.has_backlog:
        return f"late for {result.paced.rate_hz:g} Hz"
    text = number(latency.clipped_mean)
    if latency.clipped_std is not None:
        text += f" ± {latency.clipped_std:.{len(text.partition('.')[2])}f}"
    return f"{text} ({result.validity.verdict})" if result.validity and result.validity.verdict != "trusted" else text


def _image_size(result: Result) -> str:
    for shape in (each.shape for each in result.inputs or () if len(each.shape) == 4):
        for channels, (height, width) in ((shape[1], shape[2:]), (shape[3], shape[1:3])):
            if channels in (1, 3):
                return str(height) if height == width else f"{height}x{width}"
    return "-"


def _titled(name: str, result: Result, of_backend: bool) -> str:
    """With the axes that its key has: those that the sweep set."""
    given = [item.partition("=")[0] for item in result.key.removeprefix(_key_start(result)).split(",")]
    axes = [
        f"{axis}={value}" for axis, value in result.axes.items() if axis in given and is_setting(axis) == of_backend
    ]
    return " ".join([name, *axes])


def _key_start(result: Result) -> str:
    return "".join(f"{result.axes[name]}/" for name in ("model", "backend", "device"))


def _model_title(result: Result) -> str:
    return _titled(result.model.name, result, of_backend=False)


def _backend_title(result: Result) -> str:
    return _titled(str(result.axes["backend"]), result, of_backend=True)


def one_csv(document: RunDocument) -> str:
    """Samsung ONE's report, in ms and kB. It has no column for trust, so a misleading result has no figures."""
    header = ["Model", "Backend", "ModelLoad_Time", "Prepare_Time"]
    header += [f"Execute_Time_{name}" for name in ("Min", "Max", "Mean")]
    header += [f"{phase}_{kind}" for kind in _ONE_MEMORY for phase in (*_ONE_PHASES, "Peak")]
    several_devices = len({result.device.name for result in document.results}) > 1
    rows: list[list[Cell]] = [list(header)]
    for result in document.results:
        row: list[Cell] = [_model_title(result), _backend_title(result) + f" on {result.device.name}" * several_devices]
        latency, phases, memory = result.latency_ms, result.phases_ms, result.memory_mib
        if latency and phases and memory and not result.is_invalid and not (result.paced and result.paced.has_backlog):
            row += [phases.load, phases.prepare, latency.min, latency.max, latency.mean]
            for kind in _ONE_MEMORY:
                sizes_mib = [getattr(getattr(memory, phase), kind.lower()) for phase in _ONE_PHASES.values()]
                sizes_kb = [None if size is None else round(size * 1024) for size in sizes_mib]
                row += [*sizes_kb, max((size for size in sizes_kb if size is not None), default=None)]
        rows.append(row + [None] * (len(header) - len(row)))
    return csv_text(rows)
