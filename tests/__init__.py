import os

import torch

# Triton reads it when it is imported, which Lightning does. Its interpreter runs real kernels on a CPU.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
