"""The settings: their schema, validation and presets."""
