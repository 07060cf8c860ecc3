import pytest
from support import stub_driver


@pytest.fixture(scope="session")
def stubbed(tmp_path_factory):
    """The environment of a process whose driver is the stub."""
    return stub_driver.environment(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver():
    """For the files named stubbed_*.py, which run in such a process. It starts with one H100 of 4 SMs."""
    from tirx_cuda.backend.driver import local_chip

    local_chip.cache_clear()
    stub = stub_driver.StubDriver()
    yield stub
    stub.close()
    assert stub.failures == []
