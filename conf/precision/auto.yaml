# @package _global_
# On a GPU, the checkpoint's dtype, or bf16 if that is fp32 and does not fit in memory. On a CPU, fp32.
precision: auto
