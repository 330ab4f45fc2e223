"""The config's schema, its loader, and the presets."""
