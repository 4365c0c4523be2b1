id: smollm1.7b
name: HuggingFaceTB/SmolLM2-1.7B
family: SmolLM2
