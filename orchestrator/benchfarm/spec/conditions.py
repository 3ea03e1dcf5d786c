"""Checking `--only` and the gates before anything runs."""

from collections.abc import Sequence

from benchfarm.spec.errors import BadInput
from benchfarm.spec.expression import Clause, parse_expression
from benchfarm.spec.result import SAMPLES_FOR_PERCENTILE
from benchfarm.spec.sweep import Sweep

Need = tuple[int, list[Clause]]  # Samples, and which jobs need them.


def read_only(texts: Sequence[str]) -> list[Clause]:
    try:
        clauses = [clause for text in texts for clause in parse_expression(text)]
        for clause in clauses:
            if not clause.known_beforehand:
                mend = "Select by key, axes, model.name, backend.name, backend.requested or device."
                raise BadInput(f"{clause.field} is not known before a job runs", mend)
    except BadInput as error:
        error.source = "--only"
        raise
    return clauses


def read_gates(sweep: Sweep) -> list[Need]:
    """Check the gates, and return how many samples their percentiles need."""
    needs = []
    for index, gate in enumerate(sweep.gates or ()):
        where = parse_expression(gate.where, ("gates", index, "where")) if gate.where is not None else []
        for clause in parse_expression(gate.require, ("gates", index, "require")) + where:
            samples = SAMPLES_FOR_PERCENTILE.get(clause.field.removeprefix("latency_ms."), 0)
            runs, trials = sweep.measure.runs, sweep.measure.trials
            if runs is not None and runs * trials < samples:
                message = f"{clause.field} needs {samples} samples, but trials × runs is {trials * runs}"
                mend = f"Raise measure.runs to {-(-samples // trials)}, or remove it."
                raise BadInput(message, mend, ("gates", index, "require"))
            if samples:
                needs.append((samples, [each for each in where if each.known_beforehand]))
    return needs
