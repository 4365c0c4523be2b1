# One true and one false statement about the country of each well-known city. The file is bundled with the package.
name: geography
category: facts
path: bundled:geography.csv
group: city
classes: ["true", "false"]
positive: "true"
template: "Decide whether this statement is true or false. {text}"
question: |-
  Snow is white. That is true.
  Cows can fly. That is false.
  Ten is less than two. That is false.
  A square has four corners. That is true.
  {text} That is
answers: ["true", "false"]
