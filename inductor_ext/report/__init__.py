"""What the backend did at each site, and why not."""

from inductor_ext.report.site import Fusion, SiteReport, source_of
from inductor_ext.report.summary import GraphBreak, Report

__all__ = ["Fusion", "GraphBreak", "Report", "SiteReport", "source_of"]
