import shutil
import tempfile

import pytest

from tests.fakes.host import FakeHost
from tests.fakes.kubelet import FakeKubelet


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path / "host")


@pytest.fixture
def kubelet():
    folder = tempfile.mkdtemp()  # pytest's own can be too long for a socket
    server = FakeKubelet(f"{folder}/kubelet.sock")
    yield server
    server.stop()
    shutil.rmtree(folder)
