# @package _global_
# bitsandbytes' 4-bit NormalFloat.
precision: nf4
