"""The `torch.compile` backend of torch-tiles, and its reports."""

from inductor_ext.enabling import enable
from inductor_ext.export import aoti_compile_and_package
from inductor_ext.report import GraphBreak, Report, SiteReport
from inductor_ext.report.explain import explain
from inductor_ext.report.recording import record

__all__ = [
    "GraphBreak",
    "Report",
    "SiteReport",
    "aoti_compile_and_package",
    "enable",
    "explain",
    "record",
]
