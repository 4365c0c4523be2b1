id: gpt2
name: openai-community/gpt2
family: GPT-2
