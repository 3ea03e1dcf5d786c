"""The chaos run that every change must pass. `make test-system` has the long one."""

import pytest

from chaos import Chaos


@pytest.mark.timeout(900)
def test_forty_jobs_come_through_one_fault_of_each_kind(fleet):
    Chaos(fleet, seed=1).run(agents=4, jobs=40, faults=15)
