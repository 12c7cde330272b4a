"""Proves that a function computes a fused op's formula, and rewrites it to call the op.

`purity` checks that the code has no side effects. `trace` runs it on symbolic tensors, which gives a graph. `terms`
normalises the graph's expressions, `formulas` has the patterns to find in them, and `rewrite` replaces each match. At
each call, `programs` picks the rewritten function that fits the arguments. It first checks that the module's attributes
(`guards`) and the function's globals (`bindings`) have not changed. `consumption` proves that a rewritten
rotary function may overwrite its arguments.

Nothing here depends on Transformers.
"""
