"""Level Zero through ctypes: declarations, checked calls, and objects that close explicitly."""
