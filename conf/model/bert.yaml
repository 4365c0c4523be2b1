id: bert
name: google-bert/bert-base-cased
family: BERT
