id: qwen7b
name: Qwen/Qwen1.5-7B
family: Qwen1.5
