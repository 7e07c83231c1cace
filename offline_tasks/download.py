"""Find a dataset in D4RL's cache folder, or download it there."""

import hashlib
import os
import shutil
import sys
import urllib.request
import zipfile
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import ClassVar

import h5py
from tqdm import tqdm

from offline_tasks.locks import is_held, new_lock

BASE_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
# A third party's, which has no subfolders.
MIRROR_URL = "https://huggingface.co/datasets/imone/D4RL/resolve/main"
NEORL_URL = "http://datasets.polixir.site/v2"
TIMEOUT_SECONDS = 30.0  # of silence, not for the whole file


class DownloadError(OSError):
    """No address gave the file. The message says what to do instead."""


@dataclass(frozen=True)
class RemoteFile:
    """One of D4RL's files."""

    hash_name: ClassVar[str] = "SHA-256"
    folder: str
    name: str
    checksum: str
    confirmed: bool  # whether a file with another sum is refused

    def addresses(self) -> list[str]:
        if base := os.environ.get("D4RL_BASE_URL"):
            return [f"{base.rstrip('/')}/{self.folder}/{self.name}"]
        return [f"{BASE_URL}/{self.folder}/{self.name}", f"{MIRROR_URL}/{self.name}"]

    def matches(self, path: Path) -> bool:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, self.hash_name.replace("-", "").lower())
        return digest.hexdigest() == self.checksum

    def check_format(self, path: Path) -> None:
        if not h5py.is_hdf5(path):
            raise OSError("the answer is not an HDF5 file")
        # HDF5 records its own length, so this catches a cut that no header announced.
        h5py.File(path, locking=False).close()


class NeoRLFile(RemoteFile):
    hash_name = "MD5"

    def addresses(self) -> list[str]:
        base = os.environ.get("NEORL_BASE_URL") or NEORL_URL
        return [f"{base.rstrip('/')}/{self.folder}/{self.name}"]

    def check_format(self, path: Path) -> None:
        if not zipfile.is_zipfile(path):  # its table of contents comes last, so a cut fails too
            raise OSError("the answer is not a whole .npz file")


def fetch(remote: RemoteFile) -> Path:
    """The file's path in the cache. It appears under that name only when it is whole."""
    path = Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser() / remote.name
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_held(lock := Path(f"{path}.lock")):
            print(f"Waiting for the job that downloads {path}", file=sys.stderr)
        with new_lock(lock):
            if not path.exists():  # another job may have fetched it while this one waited
                _download_from_any(remote, path)
    except OSError as error:
        raise DownloadError(
            f"could not download {remote.name}:\n{error}\n"
            f"Fetch {remote.addresses()[0]} yourself and put it in {path.parent} "
            "(D4RL_DATASET_DIR names another folder), or pass a file with --dataset."
        ) from error
    return path


def _download_from_any(remote: RemoteFile, path: Path) -> None:
    partial, failures = path.with_name(f".{path.name}.download"), []
    for address in remote.addresses():
        try:
            _download(address, partial)
            remote.check_format(partial)
            if remote.confirmed and not remote.matches(partial):
                raise OSError(f"its {remote.hash_name} sum is not {remote.checksum}")
            partial.replace(path)
            return
        except (OSError, HTTPException, ValueError) as error:
            failures.append(f"  {address}: {error}")
        finally:
            partial.unlink(missing_ok=True)
    raise OSError("\n".join(failures))


def _download(address: str, path: Path) -> None:
    print(f"Downloading {address}", file=sys.stderr)
    with (
        urllib.request.urlopen(address, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
    ):
        size = int(response.headers.get("Content-Length", 0))
        with tqdm.wrapattr(
            response, "read", total=size or None, desc=path.stem, mininterval=1
        ) as source:
            shutil.copyfileobj(source, file)
        if file.tell() < size:
            raise OSError(f"cut short after {file.tell():,} of {size:,} bytes")
        file.flush()
        os.fsync(file.fileno())
