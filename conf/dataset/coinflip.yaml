# Wei et al. 2022; Kojima et al. 2022
name: coinflip
category: reasoning
path: coin_flip.json
url: https://raw.githubusercontent.com/Luckfort/CD/4902d58365f7cdc603cfe71c0b627dfbcd1a1125/dataset/coin_flip.json
sha256: 68cf201737a1463ef6bed5419622805a8934d92bff6a28a9dfbf83be3135ba5a
text: question
label: answer
classes: ["yes", "no"]
positive: "yes"
template: "{text} Follow each step above and work out whether the coin ends heads up. The answer, Yes or No, is"
question: |-
  {text}
  Answer with yes or no.
  Answer:
answers: ["Yes", "No"]
