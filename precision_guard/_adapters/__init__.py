"""Translate a training loop into the engine's steps. They decide nothing."""
