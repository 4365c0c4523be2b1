# Any model that transformers loads: model=hf model.name=HUB_ID_OR_DIRECTORY
name: ''
