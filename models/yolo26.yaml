# The YOLO26 architecture: YOLO11 with more attention, and an end-to-end head that gives distances directly.
format: 1
base: yolo11.yaml

layers:
  # Features are named after their stride.
  - {block: conv, channels: 64, kernel: 3, stride: 2}
  - {block: conv, channels: 128, kernel: 3, stride: 2}
  - {block: c3k2, channels: 256, repeats: 2, nested: false, expansion: 0.25}
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: c3k2, channels: 512, repeats: 2, nested: false, expansion: 0.25, name: features8}
  - {block: conv, channels: 512, kernel: 3, stride: 2}
  - {block: c3k2, channels: 512, repeats: 2, nested: true, name: features16}
  - {block: conv, channels: 1024, kernel: 3, stride: 2}
  - {block: c3k2, channels: 1024, repeats: 2, nested: true}
  - {block: sppf, channels: 1024, residual: true, linear_entry: true}
  - {block: c2psa, channels: 1024, repeats: 2, name: features32}

  # Meaning flows down to the fine levels.
  - {block: upsample}
  - {block: concat, from: [previous, features16]}
  - {block: c3k2, channels: 512, repeats: 2, nested: true, name: lateral16}
  - {block: upsample}
  - {block: concat, from: [previous, features8]}
  - {block: c3k2, channels: 256, repeats: 2, nested: true, name: level8}

  # Position flows back up to the coarse ones.
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: concat, from: [previous, lateral16]}
  - {block: c3k2, channels: 512, repeats: 2, nested: true, name: level16}
  - {block: conv, channels: 512, kernel: 3, stride: 2}
  - {block: concat, from: [previous, features32]}
  - {block: c3k2, channels: 1024, attention: true, name: level32}

head:
  kind: end_to_end
  from: [level8, level16, level32]
  bins: 1
