"""Recording a run in a few numbers, and finding where two records first differ."""

from precision_guard._tools.fingerprint.callback import Fingerprint
from precision_guard._tools.fingerprint.search import compare
from precision_guard._tools.fingerprint.verdict import Comparison

__all__ = ["Comparison", "Fingerprint", "compare"]
