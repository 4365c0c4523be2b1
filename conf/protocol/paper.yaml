# @package _global_
# Reproduces the paper's code, except that the solver runs to convergence.
protocol: paper
site: mlp_input
split: paper
probe:
  standardize: false
  C: 1.0
# No preprocessing of the rows, and no plateau estimate for the curve.
dataset:
  strip: false
  join_copies: false
  scale: linear
points:
  plateau: false
