# The YOLOv8 architecture: C2f blocks and an anchor-free head.
format: 1

scales:
  n: {depth: 0.33, width: 0.25}
  s: {depth: 0.33, width: 0.5}
  m: {depth: 0.67, width: 0.75, max_channels: 768}
  l: {depth: 1, width: 1, max_channels: 512}
  x: {depth: 1, width: 1.25, max_channels: 512}

layers:
  # Features are named after their stride.
  - {block: conv, channels: 64, kernel: 3, stride: 2}
  - {block: conv, channels: 128, kernel: 3, stride: 2}
  - {block: c2f, channels: 128, repeats: 3, residual: true}
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: c2f, channels: 256, repeats: 6, residual: true, name: features8}
  - {block: conv, channels: 512, kernel: 3, stride: 2}
  - {block: c2f, channels: 512, repeats: 6, residual: true, name: features16}
  - {block: conv, channels: 1024, kernel: 3, stride: 2}
  - {block: c2f, channels: 1024, repeats: 3, residual: true}
  - {block: sppf, channels: 1024, name: features32}

  # Meaning flows down to the fine levels.
  - {block: upsample}
  - {block: concat, from: [previous, features16]}
  - {block: c2f, channels: 512, repeats: 3, name: lateral16}
  - {block: upsample}
  - {block: concat, from: [previous, features8]}
  - {block: c2f, channels: 256, repeats: 3, name: level8}

  # Position flows back up to the coarse ones.
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: concat, from: [previous, lateral16]}
  - {block: c2f, channels: 512, repeats: 3, name: level16}
  - {block: conv, channels: 512, kernel: 3, stride: 2}
  - {block: concat, from: [previous, features32]}
  - {block: c2f, channels: 1024, repeats: 3, name: level32}

head:
  kind: anchor_free
  from: [level8, level16, level32]
