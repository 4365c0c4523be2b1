"""The model's own responses to prompts, and their grading."""
