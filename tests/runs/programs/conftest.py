import pytest

from lemjax.runs.programs import store


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """The directory of the entries of an empty cache."""
    monkeypatch.setenv(store.DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache" / "programs"
