"""Small files kept between processes: built programs and templates, and what was learnt about a device."""

import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

_log = logging.getLogger(__name__)
_DIGEST_BYTES = hashlib.sha256().digest_size
LIMIT_BYTES = 2 << 30
"""What one device's folder may hold when a process first writes to it; the oldest entries make room."""


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class DiskCache:
    """Bytes by key. A damaged entry reads as missing, and a folder that cannot be used only costs time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._warned = False
        self._trimmed = False

    def read(self, key: str) -> bytes | None:
        try:
            self._check_private()
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return data if digest == _digest(key.encode() + data) else None

    def write(self, key: str, data: bytes, publish: Callable[[str, Path], None] = os.replace) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_private()
            self._trim_once()
            self._replace(self._path(key), _digest(key.encode() + data) + data, publish)
        except OSError as error:
            if not self._warned:
                _log.warning("Built kernels cannot be cached: %s. Set cache_dir to a folder of your own.", error)
            self._warned = True

    def write_first(self, key: str, data: bytes) -> bytes:
        """Write, unless another process has. Returns what the entry holds."""
        self.write(key, data, os.link)
        if (stored := self.read(key)) is None:  # a damaged entry is in the way
            self.write(key, stored := data)
        return stored

    def _path(self, key: str) -> Path:
        return self.folder / f"{_digest(key.encode()).hex()[:40]}.bin"

    def _check_private(self) -> None:
        """Entries are code that gets run, so nobody else may be able to plant one."""
        status = self.folder.stat()
        if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            raise PermissionError(f"other users can write to {self.folder}")

    def _replace(self, path: Path, content: bytes, publish: Callable[[str, Path], None]) -> None:
        descriptor, partial = tempfile.mkstemp(dir=self.folder, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            publish(partial, path)
        except (FileExistsError, PermissionError):  # Windows replaces no file that another reader or writer has open
            if not path.exists():
                raise
        finally:
            Path(partial).unlink(missing_ok=True)

    def _trim_once(self) -> None:
        if self._trimmed:
            return
        self._trimmed = True
        with contextlib.suppress(FileNotFoundError, PermissionError):  # another process is trimming, or reading
            entries = [(path.stat(), path) for path in self.folder.glob("*.bin")]
            kept_bytes = 0
            for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime, reverse=True):
                kept_bytes += status.st_size
                if kept_bytes > LIMIT_BYTES:
                    path.unlink()


@cache
def cache_for(identity: str, root: Path) -> DiskCache:
    """The cache of the device and driver that `identity` describes."""
    return DiskCache(Path(root).absolute() / _digest(identity.encode()).hex()[:16])
