# Samples generation.sample_count responses to each prompt at generation.temperature.
name: sample
