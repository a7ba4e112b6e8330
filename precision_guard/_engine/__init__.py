"""Runs a step under guard, decides what to do about its fault, and does it. It knows no particular training loop.

`transaction` is the way of one step, and the place to start reading. `guard` is what an adapter calls.
"""
