"""A model's layers, optimizers and call sites, its memory, and the processes that share it."""
