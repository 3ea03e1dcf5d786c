"""The long chaos run. FARM_CHAOS_SEED chooses other faults."""

import os

import pytest

from chaos import Chaos


@pytest.mark.timeout(2400)
def test_five_hundred_jobs_on_eight_agents_come_through_fifty_faults(fleet):
    Chaos(fleet, int(os.environ.get("FARM_CHAOS_SEED", 1))).run(agents=8, jobs=500, faults=50)
