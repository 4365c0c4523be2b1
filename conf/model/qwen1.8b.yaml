id: qwen1.8b
name: Qwen/Qwen1.5-1.8B
family: Qwen1.5
