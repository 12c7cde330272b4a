"""Proves that a function computes a fused op's formula, and rewrites it to call the op.

`purity` reads its code, `trace` runs it on symbols, `terms` puts the graph in one spelling, `formulas` says what to
look for, `rewrite` replaces that, and `programs` picks the result that fits a call, if the `guards` on its module
and the `bindings` of its names still hold. Nothing here knows Transformers.
"""
