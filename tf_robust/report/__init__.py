"""Self-contained HTML reports."""

from tf_robust.report.me_ada import generated_gallery
from tf_robust.report.proxies import write_ranking, write_samples_report
from tf_robust.report.robustness import write_report
from tf_robust.report.trade_off import trade_off

__all__ = [
    "generated_gallery",
    "trade_off",
    "write_ranking",
    "write_report",
    "write_samples_report",
]
