"""A real server under a seeded mix of everything that clients do. `make soak` runs it; see docs/reliability.md."""
