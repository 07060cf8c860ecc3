import os
import tempfile

# The simulator's products are small, and threads would only fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Tests never touch the user's cache. Workers inherit the folder, and so share what they compile."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="tirx-cuda-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["TIRX_CUDA_CACHE"] = folder.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from tirx_cuda.backend.driver import why_no_gpu

        if reason := why_no_gpu():
            pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return module
