"""What every build goes through: the cache and its keys, and the worker processes."""
