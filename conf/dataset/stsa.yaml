# Socher et al. 2013
name: stsa
category: emotion
path: stsa.binary.train
url: https://raw.githubusercontent.com/Luckfort/CD/4902d58365f7cdc603cfe71c0b627dfbcd1a1125/dataset/stsa.binary.train
sha256: 71c04bcc41291fa47454dd670df701b14ee9249156babeaac404cfe2c8d74338
format: stsa
classes: ["0", "1"]
positive: "1"
template: "{text} The line above comes from a film review and sums up what its writer thought. Say whether its sentiment is positive or negative."
question: |-
  Review: a warm , clever film with a fine cast .
  Sentiment: positive
  Review: two dull hours that i want back .
  Sentiment: negative
  Review: the jokes are stale and the plot is a mess .
  Sentiment: negative
  Review: i smiled from start to finish .
  Sentiment: positive
  Review: {text}
  Sentiment:
answers: ["negative", "positive"]
