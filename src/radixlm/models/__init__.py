"""The supported models. `registry` finds the one for a checkpoint, and `family` has the helpers that build them."""
