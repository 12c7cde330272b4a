"""Intel's 2D block loads and stores, as each Triton spells them."""
