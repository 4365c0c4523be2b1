# A Hugging Face dataset, by name or directory: dataset=hub dataset.path=NAME
path: null
format: hub
