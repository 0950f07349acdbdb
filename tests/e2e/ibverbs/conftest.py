import pytest

from support.netns import Network
from support.rdma_programs import Programs


@pytest.fixture(scope="module")
def hosts():
    with Network(hosts=2) as network:
        yield network.hosts


@pytest.fixture
def programs():
    with Programs() as started:
        yield started
