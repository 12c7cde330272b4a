"""Profiles: a build's machine code, counted by source line, and what is likely to make it slow."""
