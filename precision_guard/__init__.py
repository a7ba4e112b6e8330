"""PyTorch Lightning callbacks that make 16-bit training safe."""

from precision_guard._adapters.lightning import namespaces as _namespaces  # noqa: F401 (before any other import of Lightning)

# isort: split
from precision_guard import metrics
from precision_guard._callbacks import DriftMonitor, OverflowFallback, PrecisionGuard, RangeMonitor
from precision_guard._cures.shipping import apply_policy, promote
from precision_guard._reporting.incidents import Incident, NumericalError
from precision_guard._tools.audit import AuditReport, PrecisionAudit, audit
from precision_guard._tools.fingerprint import Comparison, Fingerprint, compare
from precision_guard._tools.reproduction import reproduce

__version__ = "1.1.0.dev0"
__all__ = [
    "AuditReport",
    "Comparison",
    "DriftMonitor",
    "Fingerprint",
    "Incident",
    "NumericalError",
    "OverflowFallback",
    "PrecisionAudit",
    "PrecisionGuard",
    "RangeMonitor",
    "apply_policy",
    "audit",
    "compare",
    "metrics",
    "promote",
    "reproduce",
]
