# Every setting and its default is in src/probing/config/schema.py, and explained in docs/configuration.md.
# `python train.py --help` prints them all.
defaults:
  - schema
  - model: smollm135m
  - dataset: geography
  - precision: auto
  - noise: none
  - generation: none
  - protocol: standard
  - _self_
  - experiment: null
  - override hydra/sweeper: probing
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${run_name:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep
    subdir: ${run_name:}
  output_subdir: null  # results.json contains the resolved config.
  help:
    header: |
      Probe every layer of a language model, and find the depth at which it represents a concept.

        python train.py model=qwen14b dataset=coinflip
        python train.py dataset=file dataset.path=data.csv
        python train.py -m model=smollm135m,pythia70m dataset=cities,coinflip
