"""Writing a job's files out of the cache."""

import zipfile
from pathlib import Path

import numpy as np

from benchfarm.analysis.observations import observed, rounds_named
from benchfarm.scheduler.archive import Archive, inputs_of
from benchfarm.spec.result import Result
from benchfarm_agent.service.replay import write_replay
from benchfarm_agent.service.round_runner import needed_files
from benchfarm_agent.worker.tensors import read_tensors


def export_tensors(archive: Archive, result: Result, folder: Path) -> None:
    """Write what the model was fed and what it answered. Quantised outputs become real values."""
    first_runs = observed(rounds_named(archive.rounds(result.job), "trial")[:1], "first_run")
    digests = {"inputs": inputs_of(result)} | ({"outputs": first_runs[0].outputs_sha256} if first_runs else {})
    paths = {name: archive.file(sha256) for name, sha256 in digests.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, path in paths.items():
        # Not numpy.savez: it takes names as keywords, and a tensor may be called "file".
        with zipfile.ZipFile(folder / f"{name}.npz", "w") as arrays:
            for tensor in read_tensors(path):
                with arrays.open(f"{tensor.name}.npy", "w", force_zip64=True) as file:
                    np.save(file, tensor.real_values())


def export_repro(archive: Archive, result: Result, folder: Path) -> None:
    """Write one trial of the job, for `farm-agent run`."""
    round_ = archive.repro(result.job)
    write_replay(round_, {sha256: archive.file(sha256) for sha256 in needed_files(round_)}, folder)
