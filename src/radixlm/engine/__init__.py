"""The loop, what feeds it, and the two ways to run it: on a thread (`Engine`) or in a child process (the server)."""
