"""The `radixlm bench` commands. They share the datasets, the load generator and the plots."""
