# The development split of Universal Dependencies English EWT (Silveira et al. 2014; CC BY-SA 4.0), labelled per word.
name: ewt
category: syntax
path: en_ewt-ud-dev.conllu
url: https://raw.githubusercontent.com/UniversalDependencies/UD_English-EWT/15d613d8447b3478787d4c278730a1e48a945efb/en_ewt-ud-dev.conllu
sha256: 531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6
label: upos
