# Geva et al. 2021. The prompt contains only the question, as described in the paper.
name: strategyqa
category: reasoning
path: StrategyQA_task.json
url: https://raw.githubusercontent.com/Luckfort/CD/4902d58365f7cdc603cfe71c0b627dfbcd1a1125/dataset/StrategyQA_task.json
sha256: 60af9081fed20102fd8bb1e02dc7d9f12238efcba33e4c1a56b4d61cb6409803
format: strategyqa
classes: ["Yes", "No"]
positive: "Yes"
template: |-
  Answer each question with yes or no, reasoning in steps.
  Q: Could a penguin reach the top of a tall tree by flying?
  Steps: Penguins are birds, but their wings have become flippers. No living penguin can fly, so it could not get there by air.
  A: no
  Q: {text}
  Steps:
question: |-
  Question: Could a goldfish ride a bicycle?
  Answer: No
  Question: Would an ice cube melt in a hot oven?
  Answer: Yes
  Question: Is a blue whale heavier than a piano?
  Answer: Yes
  Question: Did Julius Caesar own a telephone?
  Answer: No
  Question: {text}
  Answer:
answers: ["Yes", "No"]
