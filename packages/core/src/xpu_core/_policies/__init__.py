"""The built-in GRF policies. Each is a plugin like any other."""
