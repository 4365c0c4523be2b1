# @package _global_
# The noise ablation.
hydra:
  mode: MULTIRUN
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_noise
  sweeper:
    params:
      model: gemma7b
      dataset: cities,commonclaim,counterfact,hateeval,stsa,imdb,sarcasm,strategyqa,coinflip
      noise: none,paper
