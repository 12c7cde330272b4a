"""One module for each op: its checks, launches and gradient."""
