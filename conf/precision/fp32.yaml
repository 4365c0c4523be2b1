# @package _global_
# 4 bytes per weight.
precision: fp32
