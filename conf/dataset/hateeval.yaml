# Basile et al. 2019
name: hateeval
category: emotion
path: hateeval.tsv
url: https://raw.githubusercontent.com/Luckfort/CD/4902d58365f7cdc603cfe71c0b627dfbcd1a1125/dataset/hateeval.tsv
sha256: fdd34bf56f0afa744ee7484774d259d83a756033cd8049ded81bd55d2fcb1272
terms: "academic use on request, CC BY-NC 4.0; see github.com/msang/hateval"
label: HS
classes: ["1", "0"]
positive: "1"
per_class: 3000
template: "{text} Say whether the comment above contains hate speech."
question: |-
  Comment: {text}
  Does the comment contain hate speech, yes or no?
  Answer:
answers: ["Yes", "No"]
