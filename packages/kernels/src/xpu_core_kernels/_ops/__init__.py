"""The ops, by kind. Each has its formula, kernels, tiles, launches, operator, function and module in one place."""
