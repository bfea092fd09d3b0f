"""Accuracy on public data sets, through any OpenAI-compatible server."""
