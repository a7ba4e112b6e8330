from precision_guard._reporting.incidents import Incident, NumericalError

__all__ = ["Incident", "NumericalError"]
