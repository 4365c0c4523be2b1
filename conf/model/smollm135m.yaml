id: smollm135m
name: HuggingFaceTB/SmolLM2-135M
family: SmolLM2
