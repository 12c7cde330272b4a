"""Plain data and errors: what a kernel, a target, a choice and a build are."""
