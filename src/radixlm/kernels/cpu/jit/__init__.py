"""The source of the CPU kernels. Only the compiling processes of `build.py` import it, and with it Numba.

A kernel is a function `(arguments, task, scratch)` that does one of a launch's independent tasks. Every sum has one
fixed order, so no result depends on how the work is split into tasks, or on which rows share a task.
"""
