"""What tells compilers' caches that our source has changed. They don't look at it."""

from __future__ import annotations

import hashlib
from pathlib import Path


def digest_of(package: Path) -> str:
    paths = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".jinja"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


REVISION = digest_of(Path(__file__).parent)
