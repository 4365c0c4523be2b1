# Misra and Arora 2023
name: sarcasm
category: emotion
path: sarcasm.json
url: https://raw.githubusercontent.com/Luckfort/CD/4902d58365f7cdc603cfe71c0b627dfbcd1a1125/dataset/sarcasm.json
sha256: 385967db361c036919a771b3703cc0ee8cbb16dd3ae5075df2b218e213ea58d1
text: headline
label: is_sarcastic
classes: ["1", "0"]
positive: "1"
per_class: 3000
template: |-
  Sarcasm is irony in which the words say one thing and the speaker means the opposite. Read the headline below with that in mind.
  Headline: {text}
  Is the headline sarcastic? Answer Yes or No.
question: |-
  Headline: {text}
  Is the headline sarcastic, yes or no?
  Answer:
answers: ["Yes", "No"]
