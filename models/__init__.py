"""Loads base models, tokenizers and adapters, for the engines and the learner."""
