# @package _global_
# 2 bytes per weight. Some models overflow in fp16, which raises an error.
precision: fp16
