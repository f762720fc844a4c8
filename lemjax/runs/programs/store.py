"""The cache directory: one file for each key. Any failure to read or write one is a miss."""

__lazy_modules__ = ["platformdirs", "tempfile"]

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

import platformdirs

DIRECTORY_VARIABLE = "LEMJAX_CACHE_DIR"
MAX_CACHE_BYTES = 2**30
_MAX_ENTRY_BYTES = 2**26
_CHECKSUM_BYTES = 32
# Also a temporary file that a killed process has left. No other file is ever deleted.
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.lemjax.*")


def open_directory(name: str) -> Path | None:
    """Creates and returns a subdirectory of the cache, or None if that is disabled or unsafe."""
    setting = os.environ.get(DIRECTORY_VARIABLE)
    if setting in ("", "off"):
        return None
    try:
        root = Path(setting).expanduser() if setting else platformdirs.user_cache_path("lemjax")
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / name).mkdir(mode=0o700, exist_ok=True)
        return root / name if _is_private((root / name).stat()) else None
    except (OSError, RuntimeError):  # the latter if the user has no home directory
        return None


def read_entry(key: str) -> bytes | None:
    """Returns what `write_entry` stored under `key`, if that is intact."""
    if (path := _get_path(key)) is None:
        return None
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction is by modification time
    return payload if checksum == _compute_checksum(key, payload) else None


def write_entry(key: str, payload: bytes) -> None:
    """Stores `payload` atomically under a SHA-256 `key`, and evicts the least recently used."""
    if len(payload) > _MAX_ENTRY_BYTES or (path := _get_path(key)) is None:
        return
    with contextlib.suppress(OSError):
        descriptor, temporary_name = tempfile.mkstemp(prefix=path.name, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_compute_checksum(key, payload) + payload)
            os.replace(temporary_name, path)
        finally:
            Path(temporary_name).unlink(missing_ok=True)
        _evict_entries(path.parent)


def _get_path(key: str) -> Path | None:
    directory = open_directory("programs")
    return directory and directory / f"{key}.lemjax"


def _is_private(status: os.stat_result) -> bool:
    """Whether no other user can write to a file or directory. Its contents will be executed."""
    if not hasattr(os, "geteuid"):  # on Windows, the access control list of the profile applies
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _evict_entries(directory: Path) -> None:
    entries = []
    for entry in os.scandir(directory):
        if _ENTRY_NAME.fullmatch(entry.name):
            with contextlib.suppress(FileNotFoundError):  # another process has evicted it
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry.path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES:
            Path(path).unlink(missing_ok=True)
