"""Structured output, built on llguidance.

`builder` turns a request's JSON schema, regex, EBNF or structural tag into grammar text, where requests are validated.
`json_string` rewrites a custom tool's grammar for the JSON string in which the model writes that tool's input.
`validator` tries that text in a subprocess with limits on time and memory. The rest runs in the scheduler's process: it
compiles a matcher for each request, and computes the token masks.
"""
