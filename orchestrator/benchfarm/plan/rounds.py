"""The round that measures one trial of a job."""

import json
import math

from benchfarm.plan.placement import with_index
from benchfarm.spec.job import Job, Variant
from benchfarm.spec.sweep import MAX_RUNS, Measure
from benchfarm_agent.rpc.agent_pb2 import ModelFile, Repeat, Settings, Step, Worker

DEFAULT_MAX_TIME_S = 60.0  # For a job.
# For each trial:
DEFAULT_TIME_S = 0.2
DEFAULT_MIN_RUNS = 10
DEFAULT_MAX_RUNS = 10_000
WARMUP_TIME_S = 0.05
WARMUP_MIN_RUNS = 5
WARMUP_SHARE = 0.25  # Of max_time_s, at most.
# Importing a runtime can take this long on a small board, and says nothing about the model.
MIN_START_TIMEOUT_S = 120.0


def worker_for(job: Job, variant: Variant, inputs_sha256: str, env: dict[str, str]) -> Worker:
    backend = job.backend
    assert backend.environment and backend.requested.threads and backend.requested.accelerator
    settings = Settings(
        backend=backend.name,
        threads=backend.requested.threads,
        accelerator=with_index(backend.requested.accelerator),
        signature=variant.signature,
        options_json=json.dumps(backend.options),
        trust=variant.trust,
    )
    files = [ModelFile(name=name, sha256=sha256) for name, sha256 in variant.files.items()]
    return Worker(environment=backend.environment, env=env, files=files, inputs_sha256=inputs_sha256, settings=settings)


def trial_steps(measure: Measure, gate_samples: int, is_first: bool) -> list[Step]:
    timeout_s = measure.timeout_s
    build_timeout_s = measure.build_timeout_s or timeout_s
    steps = [
        Step(phase="start", timeout_s=max(timeout_s, MIN_START_TIMEOUT_S)),
        Step(phase="load", timeout_s=build_timeout_s),
        Step(phase="prepare", timeout_s=build_timeout_s),
        Step(phase="first_run", timeout_s=timeout_s, keep_outputs=is_first),
        Step(phase="warmup", timeout_s=timeout_s, repeat=_warmup(measure)),
        Step(phase="execute", timeout_s=timeout_s, repeat=_timed(measure, gate_samples)),
    ]
    # Describing may load the model and run it once more.
    return [*steps, Step(phase="describe", timeout_s=build_timeout_s + timeout_s)] if is_first else steps


def _budget_s(measure: Measure) -> float:
    return (measure.max_time_s or max(DEFAULT_MAX_TIME_S, measure.min_time_s or 0)) / measure.trials


def _warmup(measure: Measure) -> Repeat:
    if measure.warmup is not None:
        return Repeat(min_runs=measure.warmup, max_runs=measure.warmup)
    max_time_s = _budget_s(measure) * WARMUP_SHARE
    min_time_s = min(WARMUP_TIME_S, max_time_s)
    return Repeat(min_runs=WARMUP_MIN_RUNS, max_runs=DEFAULT_MAX_RUNS, min_time_s=min_time_s, max_time_s=max_time_s)


def _timed(measure: Measure, gate_samples: int) -> Repeat:
    if measure.runs is not None:
        return Repeat(min_runs=measure.runs, max_runs=measure.runs)
    given_time = measure.min_time_s is not None
    return Repeat(
        min_runs=max(DEFAULT_MIN_RUNS, math.ceil(gate_samples / measure.trials)),
        max_runs=MAX_RUNS if given_time else DEFAULT_MAX_RUNS,
        min_time_s=(measure.min_time_s or 0) / measure.trials
        if given_time
        else min(DEFAULT_TIME_S, _budget_s(measure)),
        # A gate's samples outrank the default budget, but not one that the sweep set.
        max_time_s=None if gate_samples and measure.max_time_s is None else _budget_s(measure),
    )
