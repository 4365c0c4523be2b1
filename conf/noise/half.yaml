# Prepends six random letters to half of the texts.
name: half
fraction: 0.5
