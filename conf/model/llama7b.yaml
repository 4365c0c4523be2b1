id: llama7b
name: meta-llama/Llama-2-7b-chat-hf
family: Llama-2
