"""The steps that are heavy enough to disturb a measurement. Each takes a cache first, and may run on another node."""

from dataclasses import replace

from benchfarm.analysis.judge import Evidence, check_job, judge
from benchfarm.datasets.synthetic import store_inputs
from benchfarm.spec.errors import MissingFile
from benchfarm.spec.job import Feed
from benchfarm.spec.result import Result
from benchfarm_agent.service.artifact_cache import ArtifactCache
from benchfarm_agent.worker.tensors import read_tensors


def make_inputs(cache: ArtifactCache, feeds: list[Feed], seed: int, count: int) -> list[str]:
    return [store_inputs(feeds, seed, cache, draw) for draw in range(count)]


def has_wrong_outputs(cache: ArtifactCache, evidence: Evidence) -> bool:
    return bool(check_job(_reading(cache, evidence)).faults)


def judge_job(cache: ArtifactCache, evidence: Evidence) -> Result:
    return judge(_reading(cache, evidence))


def require(cache: ArtifactCache, digests: set[str]) -> None:
    for sha256 in digests:
        if sha256 not in cache:
            raise MissingFile(sha256)


def _reading(cache: ArtifactCache, evidence: Evidence) -> Evidence:
    return replace(evidence, read_tensors=lambda sha256: read_tensors(cache.path(sha256)))
