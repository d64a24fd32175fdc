# Boxwright's recipe for training from scratch. It is made for small datasets and short runs.
format: 1
base: hyp.scratch-low.yaml

optimizer: Muon
lr0: 0.003
lrf: 0.05
momentum: 0.9
muon_rows: 64
nominal_batch: 0
warmup_epochs: 1
warmup_momentum: 0.9
warmup_bias_lr: 0
norm_batches: 8
fit_to_run: true

scale: 0.3
mosaic: 0.5
close_mosaic: 10
