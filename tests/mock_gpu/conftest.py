import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import fresh_cache

from tests.mock_gpu import control
from torch_tiles import plans
from torch_tiles.triton_host import eager


@pytest.fixture(autouse=True)
def inference_with_no_timings_kept(monkeypatch, tmp_path):
    monkeypatch.setattr("inductor_ext.tuning.choices.cache_dir", lambda: tmp_path)
    torch._dynamo.utils.counters.clear()
    with torch.no_grad(), config.patch({"triton.autotune_pointwise": False}):
        yield


@pytest.fixture
def new_kernels(monkeypatch):
    """Each that Triton compiles or loads from disk, as if the process had made none before."""
    from triton.compiler import CompiledKernel

    found, start = [], CompiledKernel.__init__
    monkeypatch.setattr(CompiledKernel, "__init__", lambda k, *xs: found.append(k) or start(k, *xs))
    monkeypatch.setattr(plans, "cache", {})
    eager._define.cache_clear()
    yield found
    eager._define.cache_clear()


@pytest.fixture
def whole_compiler(monkeypatch, new_kernels):
    """Kernels get their real code and resources, and a launch that needs too much fails."""
    monkeypatch.setattr(control.Compiler, "is_whole", True)
    with fresh_cache():
        yield
