"""Instruments that measure a step as it runs."""
