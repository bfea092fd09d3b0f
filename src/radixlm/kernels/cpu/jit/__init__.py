"""The CPU kernels' source. It is imported, and Numba with it, only when a kernel is missing from the cache.

A kernel is a function `(arguments, task, scratch)` that does one of a step's independent tasks. No result depends on
how the work is cut into tasks, or on which rows share one: every sum has one fixed order.
"""
