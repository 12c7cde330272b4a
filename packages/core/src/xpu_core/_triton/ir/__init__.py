"""Analyses and rewrites of Triton's IR. They work on its text, the only form that every Triton exposes to Python."""
