import pytest

from tests.support import tensorrt_double


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(version)` makes the double the TensorRT-LLM that child processes find."""

    def install(version):
        for name, value in tensorrt_double.install(tmp_path / "a folder with spaces", version).items():
            monkeypatch.setenv(name, value)

    return install
