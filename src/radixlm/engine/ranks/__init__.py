"""What runs on the ranks other than 0. Rank 0 broadcasts each call that it makes to its worker, and they repeat it."""
