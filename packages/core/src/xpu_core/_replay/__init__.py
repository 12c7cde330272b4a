"""The built-in plugin `replay`, which records a step on each kind of device, and the check of a recording."""
