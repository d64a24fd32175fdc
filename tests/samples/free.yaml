# The smallest anchor-free model that the tests can train.
format: 1
layers:
  - {block: conv, channels: 8, kernel: 3, stride: 2}
  - {block: conv, channels: 16, kernel: 3, stride: 2}
  - {block: conv, channels: 16, kernel: 3, stride: 2, name: fine}
  - {block: conv, channels: 24, kernel: 3, stride: 2, name: coarse}
head: {kind: anchor_free, from: [fine, coarse]}
