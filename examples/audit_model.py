"""Which precision suits flan-t5-small?

python examples/audit_model.py
"""

import torch
from finetune_t5 import FineTune, make_batches

from precision_guard import audit

if __name__ == "__main__":
    module = FineTune().to("cuda" if torch.cuda.is_available() else "cpu")
    print(audit(module, make_batches(steps=2, size=2), batches=2))
