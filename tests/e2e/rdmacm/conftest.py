import pytest

from support.netns import Network
from support.rdma_programs import Programs


@pytest.fixture
def network():
    with Network(hosts=2) as network:
        yield network


@pytest.fixture(scope="module")
def host():
    """A host with one interface besides loopback, and no default route."""
    with Network(hosts=1) as network:
        yield network.hosts[0]


@pytest.fixture
def programs():
    with Programs() as programs:
        yield programs
