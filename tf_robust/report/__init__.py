"""Self-contained HTML reports."""

from tf_robust.report.robustness import write_report

__all__ = ["write_report"]
