"""The built-in engine, on plain transformers."""
