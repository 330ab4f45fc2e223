"""Converts messages and restrictions to token ids and masks."""
