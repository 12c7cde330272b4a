"""Long-lived processes that keep compilers away from the user's interpreter."""
