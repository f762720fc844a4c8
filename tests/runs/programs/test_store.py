import os
import sys

import pytest

from lemjax.runs.programs import store

KEYS = [digit * 64 for digit in "012"]


def test_a_damaged_or_renamed_entry_is_a_miss(cache_directory):
    store.write_entry(KEYS[0], b"payload")
    assert store.read_entry(KEYS[0]) == b"payload"
    (path,) = cache_directory.iterdir()
    content = path.read_bytes()
    path.with_stem(KEYS[1]).write_bytes(content)
    assert store.read_entry(KEYS[1]) is None
    for damaged in (b"", content[:-1], content[:-1] + b"x"):
        path.write_bytes(damaged)
        assert store.read_entry(KEYS[0]) is None


def test_only_the_least_recently_used_entries_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(store, "MAX_CACHE_BYTES", 2500)
    for age, key in enumerate(KEYS[:2]):
        store.write_entry(key, bytes(1000))
        os.utime(cache_directory / f"{key}.lemjax", (age, age))
    (cache_directory / "notes.txt").write_bytes(bytes(5000))
    store.read_entry(KEYS[0])
    store.write_entry(KEYS[2], bytes(1000))
    assert {path.stem for path in cache_directory.iterdir()} == {KEYS[0], KEYS[2], "notes"}


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_a_directory_that_others_can_write_to_is_not_used(cache_directory):
    store.write_entry(KEYS[0], b"payload")
    assert cache_directory.stat().st_mode & 0o777 == 0o700
    cache_directory.chmod(0o777)
    assert store.read_entry(KEYS[0]) is None


@pytest.mark.parametrize("setting", ["off", "", "file/cache"])
def test_a_disabled_or_unwritable_cache_stores_nothing(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv(store.DIRECTORY_VARIABLE, setting)
    store.write_entry(KEYS[0], b"payload")
    assert store.read_entry(KEYS[0]) is None and os.listdir() == ["file"]
