import pytest

from hosts import Network, Operator, require_hosts


@pytest.fixture
def network(farm, tmp_path_factory):
    require_hosts()
    with Network(tmp_path_factory.mktemp("network")) as network:
        yield network
        farm.close()  # First, or its coordinator would look for the hosts beyond this machine.


@pytest.fixture
def operator(farm, network):
    return Operator(farm, network)
