"""File locks that a killed job does not keep, for the downloads and the tools."""

import fcntl
import tempfile
import time
from pathlib import Path

import filelock

LEASE_SECONDS = 60


def new_lock(path: Path) -> filelock.BaseFileLock:
    """flock, or where the file system has none, a marker that expires unless it is renewed."""
    with tempfile.TemporaryFile(dir=path.parent) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX)
        except OSError:
            return filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
    return filelock.FileLock(path)


def is_held(path: Path) -> bool:
    """Whether a living process holds the lock. This writes nothing."""
    try:
        return time.time() - Path(f"{path}.lease").stat().st_mtime < LEASE_SECONDS
    except FileNotFoundError:
        pass
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
