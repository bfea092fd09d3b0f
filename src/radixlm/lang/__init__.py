"""SGLang's frontend language: Python functions that call a model many times.

A body appends expressions (`ir`) to its state (`interpreter`). The state's `executor` performs them in the background,
writing a `transcript` and calling a `backend`. The `tracer` records them instead, for the `compiler` to replay.
"""
