id: qwen14b
name: Qwen/Qwen1.5-14B
family: Qwen1.5
