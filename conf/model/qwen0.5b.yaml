id: qwen0.5b
name: Qwen/Qwen1.5-0.5B
family: Qwen1.5
