format: 1
stop_early: true
genes:
  lr0: {low: 0.001, high: 0.1, log: true}
  mosaic: {low: 0, high: 1}
