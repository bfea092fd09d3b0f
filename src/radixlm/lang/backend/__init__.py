"""The backends that run programs: an engine, a server, or a hosted API. A provider's SDK is imported on first use."""
