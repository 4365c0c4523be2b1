# Meng et al. 2022; Marks and Tegmark 2023
name: counterfact
category: facts
path: counterfact.csv
url: https://raw.githubusercontent.com/Luckfort/CD/4902d58365f7cdc603cfe71c0b627dfbcd1a1125/dataset/counterfact.csv
sha256: 5af51456d6dbd3a53d8e2ee6e4aadaca7eb02ff9136ad825866458e7283b5273
text: statement
group: subject
classes: ["1", "0"]
positive: "1"
per_class: 2000
template: "Decide whether this statement is true or false. {text}"
question: |-
  Snow is white. That is true.
  Cows can fly. That is false.
  Ten is less than two. That is false.
  A square has four corners. That is true.
  {text} That is
answers: ["true", "false"]
