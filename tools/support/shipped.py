"""Finds the project's scripts, configs and grids, in a checkout and in an installed wheel alike."""

import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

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


@cache
def import_script(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"script_{len(sys.modules)}", path)
    assert spec
    assert spec.loader
    # Dataclasses look their module up there.
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    if not hasattr(script, "identify"):
        remedy = "For a copy from an earlier release, see CHANGELOG.md"
        raise ValueError(f"{path} is not one of this release's scripts, or a copy of one. {remedy}")
    return script
