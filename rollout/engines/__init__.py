"""Inference engines. Token ids go in and come out."""
