"""`python -m inductor_ext.check`."""

import pytest
import torch

from inductor_ext import check
from tests.helpers import DEVICE

CASES = {case.name: case for case in check.cases(torch.device(DEVICE), 70)}


@pytest.mark.parametrize("name", CASES)
def test_each_kernel_passes_and_would_fail_if_it_were_wrong(name):
    case = CASES[name]
    args = check.inputs_for(case, torch.float32, torch.device(DEVICE))
    assert check.error_of(case, args) <= 1
    assert check.error_of(case._replace(ours=lambda *xs: case.plain(*xs) * 1.001), args) > 1
    torch.testing.assert_close(case.peer(*args), case.plain(*args))


@pytest.mark.once
def test_the_verdict_names_versions_and_failures(monkeypatch, capsys):
    right = CASES["softmax"]
    wrong = right._replace(name="undefined", ours=lambda x: x * torch.nan)
    broken = right._replace(name="broken", ours=lambda x: x.view(3))
    for cases, failures in ([right], 0), ([wrong, broken, right], 4):
        monkeypatch.setattr(check, "cases", lambda *_, cases=cases: cases)
        assert check.main([]) == bool(failures)
        printed = capsys.readouterr().out
        assert f"torch {torch.__version__}" in printed
        assert (printed.count("FAILED"), printed.count(" ok ")) == (failures, 2)
    with pytest.raises(SystemExit):
        check.main(["--device", "cuda:99"])
