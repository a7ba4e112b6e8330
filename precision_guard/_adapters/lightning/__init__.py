"""Translates a Trainer into the engine's steps. It decides nothing."""
