"""The adapter to Triton: all use of its internals is here. It probes for features instead of comparing versions."""
