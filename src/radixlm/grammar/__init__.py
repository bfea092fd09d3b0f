"""Structured output, on llguidance.

`sources` and `schema` turn what a caller asked for into a grammar's text, wherever requests are checked. `compiler`
and `guide` work in the loop's process, and `checker` in processes of its own.
"""
