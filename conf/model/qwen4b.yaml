id: qwen4b
name: Qwen/Qwen1.5-4B
family: Qwen1.5
