id: gemma7b
name: google/gemma-7b
family: Gemma
