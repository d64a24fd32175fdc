# As small a model with an anchor head.
format: 1
layers:
  - {block: conv, channels: 8, kernel: 3, stride: 2}
  - {block: conv, channels: 16, kernel: 3, stride: 2}
  - {block: conv, channels: 24, kernel: 3, stride: 2}
  - {block: c3, channels: 24, name: fine}
  - {block: conv, channels: 24, kernel: 3, stride: 2, name: coarse}
head: {kind: anchor, from: [fine, coarse], anchors: [[12, 12, 18, 18], [24, 24, 32, 32]]}
