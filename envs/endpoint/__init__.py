"""The OpenAI-compatible endpoint through which an agent plays a seat."""
