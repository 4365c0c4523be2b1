# @package _global_
# The precision ablation.
hydra:
  mode: MULTIRUN
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_precision
  sweeper:
    params:
      model: gemma2b
      precision: fp32,fp16,int8
      dataset: cities,commonclaim,counterfact,hateeval,stsa,imdb,sarcasm,strategyqa,coinflip
