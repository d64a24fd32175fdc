# YOLOv5's recipe for nano and small models. Its values are the default of every key, so it has none to set:
# docs/options.md lists them, and each run writes them all to its hyp.yaml.
format: 1
