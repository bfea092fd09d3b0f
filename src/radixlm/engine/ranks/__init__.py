"""The ranks behind one loop. Rank 0 tells the others of each launch before it makes it, and they make the same."""
