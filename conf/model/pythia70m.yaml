id: pythia70m
name: EleutherAI/pythia-70m
family: Pythia
