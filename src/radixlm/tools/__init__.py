"""The commands of `radixlm`, one module each, and what they share: flags, a client, files and reports."""
