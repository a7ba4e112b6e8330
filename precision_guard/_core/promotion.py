from precision_guard._cures.stand_ins import Promoted
from precision_guard._cures.stand_ins import Regions as _Regions

__all__ = ["Promoted", "_Regions"]
