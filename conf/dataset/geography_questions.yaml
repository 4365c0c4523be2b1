# The country of each city of `geography`, as a question for generation=greedy or sample. The file is bundled.
name: geography_questions
category: facts
path: bundled:geography_questions.csv
text: city
reference: country
template: |-
  Q: In which country is Lyon?
  A: France
  Q: In which country is {text}?
  A:
