"""Puts the fused ops into one Hugging Face model."""
