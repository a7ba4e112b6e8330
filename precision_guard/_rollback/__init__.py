"""Saving what a step changes, and putting it back.

`walk` finds the objects that hold a model's state, `snapshot` copies them, and `rollback` uses both for one step.
"""
