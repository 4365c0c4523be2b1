# Generates one response to each prompt, from the most probable token at each step.
name: greedy
