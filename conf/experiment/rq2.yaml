# @package _global_
# RQ2: every size of each family. These are the paper's 81 model-dataset pairs.
baselines:
  zero_shot: true
hydra:
  mode: MULTIRUN
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_rq2
  sweeper:
    params:
      model: gemma2b,gemma7b,llama7b,llama13b,qwen0.5b,qwen1.8b,qwen4b,qwen7b,qwen14b
      dataset: cities,commonclaim,counterfact,hateeval,stsa,imdb,sarcasm,strategyqa,coinflip
