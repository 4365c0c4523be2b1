# Marks and Tegmark 2023
name: cities
category: facts
path: cities.csv
url: https://raw.githubusercontent.com/Luckfort/CD/4902d58365f7cdc603cfe71c0b627dfbcd1a1125/dataset/cities.csv
sha256: f2560a0c1758c69935b50125111b574b71896bb75930dd87b1d8c973c1fa086e
text: statement
group: city
classes: ["1", "0"]
positive: "1"
template: "Decide whether this statement is true or false. {text}"
question: |-
  Snow is white. That is true.
  Cows can fly. That is false.
  Ten is less than two. That is false.
  A square has four corners. That is true.
  {text} That is
answers: ["true", "false"]
