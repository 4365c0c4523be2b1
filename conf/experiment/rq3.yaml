# @package _global_
# RQ3: a comparison of model families at about 2B, 7B and 13B parameters.
hydra:
  mode: MULTIRUN
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_rq3
  sweeper:
    params:
      model: gemma2b,qwen1.8b,gemma7b,llama7b,qwen7b,llama13b,qwen14b
      dataset: cities,commonclaim,counterfact,hateeval,stsa,imdb,sarcasm,strategyqa,coinflip
