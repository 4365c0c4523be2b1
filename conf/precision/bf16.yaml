# @package _global_
# 2 bytes per weight, with the range of fp32.
precision: bf16
