# @package _global_
# The three research questions and both ablations on SmolLM2, with samples that take about an hour on two CPU cores.
# GPT-2 provides a second model family at the smallest size.
max_tokens: 128  # Truncates the IMDb reviews.
split: kfold  # Extraction dominates the cost, so every row is used as a test row.
hydra:
  mode: MULTIRUN
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_smollm
  sweeper:
    params:
      model: smollm135m,smollm360m,smollm1.7b,gpt2
      precision: fp32
    grids:
      - &cities {dataset: cities}
      - &counterfact {dataset: counterfact, dataset.limit: 1200}
      - &commonclaim {dataset: commonclaim, dataset.limit: 600}
      - &stsa {dataset: stsa, dataset.limit: 400}
      - &imdb {dataset: imdb, dataset.limit: 160}
      - &sarcasm {dataset: sarcasm, dataset.limit: 600}
      - &strategyqa {dataset: strategyqa, dataset.limit: 500}
      - &coinflip {dataset: coinflip, dataset.limit: 250}
      - {<<: *cities, model: smollm135m, noise: paper}
      - {<<: *counterfact, model: smollm135m, noise: paper}
      - {<<: *stsa, model: smollm135m, noise: paper}
      - {<<: *sarcasm, model: smollm135m, noise: paper}
      - {<<: *cities, model: smollm135m, precision: "fp16,int8"}
