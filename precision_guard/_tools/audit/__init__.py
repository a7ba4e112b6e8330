"""Which precision suits a model, measured on its own batches."""

from precision_guard._tools.audit.callback import PrecisionAudit
from precision_guard._tools.audit.report import AuditReport
from precision_guard._tools.audit.survey import audit

__all__ = ["AuditReport", "PrecisionAudit", "audit"]
