"""The hooks, and the typed calls of them."""
