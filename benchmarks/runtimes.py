"""A module on other inference runtimes: in float32, for these very shapes, on as many threads as
PyTorch has."""

from __future__ import annotations

import sys
from typing import Any

import torch


def on_openvino(module: torch.nn.Module, args: list[torch.Tensor]) -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report usage
    import openvino

    model = openvino.convert_model(torch.export.export(module, tuple(args)))
    model.reshape({i: list(x.shape) for i, x in enumerate(args)})
    settings = dict(INFERENCE_PRECISION_HINT="f32", INFERENCE_NUM_THREADS=torch.get_num_threads())
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda *xs: torch.from_numpy(request.infer([x.numpy() for x in xs])[0])


def on_onnx_runtime(module: torch.nn.Module, args: list[torch.Tensor]) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    model = torch.onnx.export(module.eval(), tuple(args), verbose=False).model_proto
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Its threads would go on spinning while the next contender is timed.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    names = [each.name for each in session.get_inputs()]

    def run(*xs: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(session.run(None, dict(zip(names, (x.numpy() for x in xs))))[0])

    return run
