"""The `torch.compile` backend of torch-tiles, and `explain`."""

from inductor_ext.explaining import explain
from inductor_ext.export import aoti_compile_and_package
from inductor_ext.report import Report, SiteReport

__all__ = ["Report", "SiteReport", "aoti_compile_and_package", "explain"]
