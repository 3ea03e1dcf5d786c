"""A planned run: all that the coordinator needs to carry it out, with no path of the user's in it."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from benchfarm.spec.measure import Measure
from benchfarm.spec.result import (
    Axes,
    BackendFacts,
    DeviceFacts,
    InputFacts,
    JobError,
    ModelFacts,
    Record,
    Result,
    RunDocument,
    RunFacts,
    now,
)
from benchfarm.spec.sweep import GateSpec

MAX_INPUT_BYTES = 2 << 30


class Feed(Record):
    """How one input is filled."""

    name: str
    dtype: str
    shape: list[int]
    source: Literal["range", "value", "file", "words", "numerals"]
    values: Any = None  # [low, high], the value, or the file's digest.
    quantization: tuple[float, float] | None = None  # If set, the values are real ones, to be quantised.
    given: bool = False
    is_calibrated: bool = False  # The values span a quantised input's whole range.

    def size_bytes(self) -> int:
        return math.prod(self.shape) * int(re.sub(r"\D", "", self.dtype) or 8) // 8

    def facts(self) -> InputFacts:
        if self.source == "range":
            values = "uniform in [{:.10g}, {:.10g})".format(*self.values)
        elif self.source in ("value", "file"):
            values = f"{self.source} {self.values}"[:80]
        else:
            values = f"random {self.source}"
        values += ", quantised" if self.quantization else ""
        return InputFacts(name=self.name, dtype=self.dtype, shape=self.shape, values=values)


class ReferencePlace(Record):
    """Where a model's reference can be computed."""

    device: str
    backend: BackendFacts


class Variant(Record):
    """A model at fixed shapes."""

    model: ModelFacts
    files: dict[str, str]  # Name: digest. The model itself comes first.
    signature: str | None = None
    trust: bool = False
    feeds: list[Feed] = []
    batch: int | None = None  # None where no dimension is known to be the batch.
    traced_batch: int | None = None  # Of a traced module's example, if this variant has another.
    notes: list[str] = []

    def given_files(self) -> list[str]:
        return [*self.files.values(), *(str(feed.values) for feed in self.feeds if feed.source == "file")]


class Job(Record):
    key: str
    axes: Axes
    variant: int
    device: str
    backend: BackendFacts
    timed_reference: BackendFacts | None = None  # With a profile: the reference's runtime on this job's device.
    gate_samples: int = 0  # What the percentiles in its gates need.
    error: JobError | None = None  # Why it cannot run.


class RunPlan(Record):
    id: Annotated[str, Field(pattern=r"^[a-z0-9]+$")]
    name: str
    tags: dict[str, str]
    measure: Measure
    gates: list[GateSpec]
    devices: dict[str, DeviceFacts]
    variants: list[Variant]
    jobs: list[Job]
    references: dict[str, list[ReferencePlace]]  # By the model's format.
    chosen_as_free: dict[str, int] = {}  # The devices that `count` chose, and how many jobs each had queued then.

    def job_id(self, position: int) -> str:
        return f"{self.id}-{position + 1}"

    def files(self) -> set[str]:
        """The digests of what the jobs that can run need from the user."""
        used = [self.variants[index] for index in {job.variant for job in self.jobs if job.error is None}]
        return {sha256 for variant in used for sha256 in variant.given_files()}

    def unmeasured(self, position: int) -> Result:
        job = self.jobs[position]
        return unmeasured(self.job_id(position), job, self.variants[job.variant], self.devices[job.device])

    def preview(self) -> RunDocument:
        """What `--dry-run` shows. Nothing is stored, so the jobs have numbers and no ids."""
        results = [self.unmeasured(position) for position in range(len(self.jobs))]
        for position, result in enumerate(results):
            result.job = str(position + 1)
        run = RunFacts(id="dry-run", name=self.name, tags=self.tags, started_at=now(), finished_at=None)
        return RunDocument(run=run, results=results, gates=[])


def unmeasured(job_id: str, job: Job, variant: Variant, device: DeviceFacts) -> Result:
    """A job's result with only what is known beforehand."""
    return Result(
        job=job_id,
        key=job.key,
        axes=job.axes,
        status=job.error.status if job.error else "pending",
        error=job.error,
        notes=variant.notes,
        model=variant.model,
        device=device,
        backend=job.backend,
        inputs=[feed.facts() for feed in variant.feeds] if variant.feeds or not job.error else None,
    )
