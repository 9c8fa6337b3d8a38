"""Self-contained HTML reports."""

from tf_robust.report.me_ada import generated_gallery
from tf_robust.report.robustness import write_report

__all__ = ["generated_gallery", "write_report"]
