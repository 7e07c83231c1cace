"""Finds the project's scripts, configs and grids, in a checkout and in an installed wheel alike."""

from pathlib import Path

from support.common import suggest

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = {
    "script": ("algorithms", ".py"),
    "config": ("configs", ".yaml"),
    "grid": ("grids", ".yaml"),
}


def find(kind: str, name: str, beside: Path = Path()) -> Path:
    """The user's own file, here or in `beside`, or else a shipped one. `x` means `x.yaml` too."""
    (folder, suffix), path = FOLDERS[kind], Path(name).expanduser()
    for base in Path(), beside, ROOT, ROOT / folder:
        for candidate in base / path, base / f"{path}{suffix}":
            if candidate.is_file() and (kind != "script" or candidate.suffix == suffix):
                return candidate
    known = [
        str(file.relative_to(ROOT / folder).with_suffix(""))
        for file in (ROOT / folder).rglob(f"*{suffix}")
    ]
    raise ValueError(f"there is no {kind} {name}{suggest(path.stem, known)}")
