"""What `--only` and the gates mean for the list of jobs."""

from benchfarm.plan.jobs import Expansion
from benchfarm.spec.conditions import Need
from benchfarm.spec.errors import BadInput
from benchfarm.spec.expression import Clause, holds
from benchfarm.spec.job import Job, unmeasured


def apply_conditions(expansion: Expansion, only: list[Clause], needs: list[Need]) -> None:
    def selects(clauses: list[Clause], job: Job) -> bool:
        variant, device = expansion.variants[job.variant], expansion.devices[job.device]
        return not clauses or holds(clauses, unmeasured("", job, variant, device))

    expansion.jobs = [job for job in expansion.jobs if selects(only, job)]
    if not expansion.jobs:
        raise BadInput("no job of the sweep matches", "See the jobs with --dry-run.", source="--only")
    for samples, where in needs:
        for job in expansion.jobs:
            if selects(where, job):
                job.gate_samples = max(job.gate_samples, samples)
