"""What the ops share: checks, tiles, layout, launches, registration and Triton helpers."""

try:
    import triton.language  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "The fused ops need Triton, which is not installed. Run: xpu-core doctor --fix", name="triton"
    ) from error
