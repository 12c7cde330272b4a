"""All that xpu-core knows about Triton and its versions. It probes features, and never compares version numbers."""
