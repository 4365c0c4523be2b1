# Casper et al. 2023. Claims labelled Neither are excluded.
name: commonclaim
category: facts
path: common_claim.csv
url: https://raw.githubusercontent.com/Luckfort/CD/4902d58365f7cdc603cfe71c0b627dfbcd1a1125/dataset/common_claim.csv
sha256: acc78556774ed0b5c3501bb4c254adebc692bab52cb5c6f39d91aad09cdf554f
text: examples
classes: ["True", "False"]
positive: "True"
per_class: 3000
template: "Decide whether this statement is true or false. {text}"
question: |-
  Snow is white. That is true.
  Cows can fly. That is false.
  Ten is less than two. That is false.
  A square has four corners. That is true.
  {text} That is
answers: ["true", "false"]
