"""The HTTP server: one module per protocol, over the request path in `exchange`."""
