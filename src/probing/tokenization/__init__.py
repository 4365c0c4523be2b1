"""Prompts to token ids: chat templates, positions and character offsets."""
