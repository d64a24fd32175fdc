# Boxwright's recipe for training from --weights.
format: 1
base: hyp.default.yaml

lr0: 0.002
