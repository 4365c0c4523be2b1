id: llama13b
name: meta-llama/Llama-2-13b-chat-hf
family: Llama-2
