# The YOLO12 architecture: area attention at strides 16 and 32, and the head of YOLO11.
format: 1

scales:
  n: {depth: 0.5, width: 0.25}
  s: {depth: 0.5, width: 0.5}
  m: {depth: 0.5, width: 1, max_channels: 512, nested: true}
  l: {depth: 1, width: 1, max_channels: 512, nested: true, layer_scale: true, mlp_ratio: 1.2}
  x: {depth: 1, width: 1.5, max_channels: 512, nested: true, layer_scale: true, mlp_ratio: 1.2}

layers:
  # Features are named after their stride.
  - {block: conv, channels: 64, kernel: 3, stride: 2}
  - {block: conv, channels: 128, kernel: 3, stride: 2}
  - {block: c3k2, channels: 256, repeats: 2, nested: false, expansion: 0.25}
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: c3k2, channels: 512, repeats: 2, nested: false, expansion: 0.25, name: features8}
  - {block: conv, channels: 512, kernel: 3, stride: 2}
  - {block: a2c2f, channels: 512, repeats: 4, areas: 4, layer_scale: false, mlp_ratio: 2, name: features16}
  - {block: conv, channels: 1024, kernel: 3, stride: 2}
  - {block: a2c2f, channels: 1024, repeats: 4, layer_scale: false, mlp_ratio: 2, name: features32}

  # Meaning flows down to the fine levels.
  - {block: upsample}
  - {block: concat, from: [previous, features16]}
  - {block: a2c2f, channels: 512, repeats: 2, attention: false, name: lateral16}
  - {block: upsample}
  - {block: concat, from: [previous, features8]}
  - {block: a2c2f, channels: 256, repeats: 2, attention: false, name: level8}

  # Position flows back up to the coarse ones.
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: concat, from: [previous, lateral16]}
  - {block: a2c2f, channels: 512, repeats: 2, attention: false, name: level16}
  - {block: conv, channels: 512, kernel: 3, stride: 2}
  - {block: concat, from: [previous, features32]}
  - {block: c3k2, channels: 1024, repeats: 2, nested: true, name: level32}

head:
  kind: anchor_free
  from: [level8, level16, level32]
  separable: true
  widen_tiny_boxes: true
