# Maas et al. 2011
name: imdb
category: emotion
path: aclImdb_v1.tar.gz
url: https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz
sha256: c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe
format: imdb
group: film
classes: ["neg", "pos"]
positive: "pos"
per_class: 1000
template: "{text} Say whether this film review is positive or negative."
question: |-
  Review: {text}
  Is the review positive or negative?
  Answer:
answers: ["negative", "positive"]
