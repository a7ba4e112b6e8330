"""`precision-guard run`: a guard on each Trainer of a program that knows nothing of it."""
