# @package _global_
# The defaults: standardized block outputs; a grouped, stratified split; C selected per layer.
protocol: standard
