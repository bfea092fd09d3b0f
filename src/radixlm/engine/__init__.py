"""The frontend and the engine core. The core runs on a thread (`Engine`) or in a child process (the server)."""
