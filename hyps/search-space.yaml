# What --evolve may change. To change that, copy this file and give it as --search-space.
format: 1

# Stop a trial that is behind the others at the same epoch. It saves epochs, but drops recipes that start slowly.
stop_early: false

# Any hyp key that takes a fraction can be a gene. With `log`, steps are ratios. A range grows to include your own
# value, and a gene that cannot act on the model or the run is left out.
genes:
  lr0: {low: 0.0001, high: 0.1, log: true}
  lrf: {low: 0.01, high: 1, log: true}
  momentum: {low: 0.6, high: 0.98}
  weight_decay: {low: 0.00001, high: 0.01, log: true}
  warmup_epochs: {low: 0, high: 5}
  warmup_momentum: {low: 0, high: 0.95}
  warmup_bias_lr: {low: 0, high: 0.2}

  box: {low: 0.02, high: 0.2, log: true}
  cls: {low: 0.2, high: 4, log: true}
  cls_pw: {low: 0.5, high: 2, log: true}
  obj: {low: 0.2, high: 4, log: true}
  obj_pw: {low: 0.5, high: 2, log: true}
  anchor_t: {low: 2, high: 8}
  free_box: {low: 2, high: 20, log: true}
  free_cls: {low: 0.2, high: 4, log: true}
  free_dfl: {low: 0.4, high: 6, log: true}

  hsv_h: {low: 0, high: 0.1}
  hsv_s: {low: 0, high: 0.9}
  hsv_v: {low: 0, high: 0.9}
  degrees: {low: 0, high: 45}
  translate: {low: 0, high: 0.9}
  scale: {low: 0, high: 0.9}
  shear: {low: 0, high: 10}
  flipud: {low: 0, high: 0.5}
  mosaic: {low: 0, high: 1}
  mixup: {low: 0, high: 1}
