"""Python imports this at the start of each process under `precision-guard run`.

That includes every other interpreter that the program starts, so this file must run on any version of Python.
"""

import os
import sys

if __name__ == "sitecustomize":
    if sys.version_info >= (3, 12):  # noqa: UP036
        __import__("_precision_guard_hooks").install_hooks()
    sys.path[:] = [directory for directory in sys.path if directory != os.path.dirname(__file__)]
    # This file hides any other `sitecustomize`, which is imported in its place.
    _this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if __name__ not in str(error):
            raise
    finally:
        sys.modules.setdefault(__name__, _this_module)
