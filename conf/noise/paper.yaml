# Prepends one of these strings to every text, in equal proportions.
name: paper
fraction: 1.0
strings: [aaa, bbb]
