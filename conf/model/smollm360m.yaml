id: smollm360m
name: HuggingFaceTB/SmolLM2-360M
family: SmolLM2
