# @package _global_
# RQ1: one model of each family, across the nine datasets.
baselines:
  zero_shot: true
hydra:
  mode: MULTIRUN
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_rq1
  sweeper:
    params:
      model: gemma7b,llama7b,qwen7b
      dataset: cities,commonclaim,counterfact,hateeval,stsa,imdb,sarcasm,strategyqa,coinflip
