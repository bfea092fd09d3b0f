"""All that runs on the loop's thread. `assembly` builds a `Loop` and attaches a `Part` for each feature in use."""
