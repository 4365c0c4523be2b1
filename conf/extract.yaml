# The same settings as train.yaml. Extraction fills the cache and writes nothing else.
defaults:
  - train
  - _self_

hydra:
  run:
    dir: .
  sweeper:
    report: false
  help:
    header: |
      Fill the cache with a dataset's activations, which train.py then reuses.

        python extract.py model=qwen14b dataset=imdb trainer.devices=4
