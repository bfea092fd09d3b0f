"""SGLang's frontend language: Python functions that call a model many times.

A program's function, its body, appends expressions (`ir`) to a state (`interpreter`). The state's `executor` runs them
in the background: it calls a `backend` and writes the `transcript`. The `tracer` records the expressions instead, as a
graph that the `compiler` replays.
"""
