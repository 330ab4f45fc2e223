"""Layers that are applied to a base model from outside."""
