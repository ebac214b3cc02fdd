import pytest


@pytest.fixture
def saved(tmp_path):
    """Return a function that saves text or bytes, under a path with a space and an accent."""

    def save(content):
        path = tmp_path / "caf\u00e9 file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
