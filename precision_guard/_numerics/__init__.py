"""Formats, ranges and drift: pure functions of tensors."""
