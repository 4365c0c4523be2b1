# @package _global_
# bitsandbytes' LLM.int8(). The batch size is 1, because a row's activations would depend on the other rows.
precision: int8
