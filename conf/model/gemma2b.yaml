id: gemma2b
name: google/gemma-2b
family: Gemma
