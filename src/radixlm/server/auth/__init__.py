"""Access control: API keys (`middleware`), browser origins and host names (`origins`), and local clients (`peers`)."""
