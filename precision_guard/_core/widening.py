from precision_guard._cures.widening import Slot

__all__ = ["Slot"]
