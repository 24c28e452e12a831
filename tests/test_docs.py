"""The manual's examples run. A block that needs a download or other processes is marked `py`."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.once
@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples(page)))
    exec(compile(script.read_text(), script, "exec"), {"__name__": "example"})


@pytest.mark.once
def test_imports_go_one_way():
    layers = ["score", "tile", "kernels", "cpu", "ops", "distributed"]
    for path in (ROOT / "torch_tiles").rglob("*.py"):
        text = path.read_text()
        assert "inductor_ext" not in text and "torch._inductor" not in text, path
        if path.parent.name in layers:
            above = layers[layers.index(path.parent.name) + 1 :]
            assert not any(
                f"torch_tiles.{name} " in text or f"torch_tiles.{name}." in text for name in above
            ), path
    for path in (ROOT / "inductor_ext" / "match").glob("*.py"):
        assert "triton" not in path.read_text().replace("Triton", ""), path
