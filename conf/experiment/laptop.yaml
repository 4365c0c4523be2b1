# @package _global_
# The three research questions and both ablations, with small models and samples.
dataset:
  limit: 500
baselines:
  zero_shot: true
hydra:
  mode: MULTIRUN
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_laptop
  sweeper:
    params:
      precision: fp32
    grids:
      - model: smollm135m,smollm360m,gpt2
        dataset: cities,counterfact,stsa,sarcasm,strategyqa
      - model: smollm135m
        dataset: cities,stsa
        noise: paper
      - model: smollm135m
        dataset: cities
        precision: bf16,int8,nf4
