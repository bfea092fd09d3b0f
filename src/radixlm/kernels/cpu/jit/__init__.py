"""The CPU kernels' source. Only the compiling processes of `build` import it, and Numba with it.

A kernel is a function `(arguments, task, scratch)` that does one of a step's independent tasks. No result depends on
how the work is cut into tasks, or on which rows share one: every sum has one fixed order.
"""
