# The YOLOv5 architecture, as of its release 6.0: C3 blocks and an anchor head.
format: 1

scales:
  n: {depth: 0.33, width: 0.25}
  s: {depth: 0.33, width: 0.5}
  m: {depth: 0.67, width: 0.75}
  l: {depth: 1, width: 1}
  x: {depth: 1.33, width: 1.25}

layers:
  # Features are named after their stride.
  - {block: conv, channels: 64, kernel: 6, stride: 2}
  - {block: conv, channels: 128, kernel: 3, stride: 2}
  - {block: c3, channels: 128, repeats: 3}
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: c3, channels: 256, repeats: 6, name: features8}
  - {block: conv, channels: 512, kernel: 3, stride: 2}
  - {block: c3, channels: 512, repeats: 9, name: features16}
  - {block: conv, channels: 1024, kernel: 3, stride: 2}
  - {block: c3, channels: 1024, repeats: 3}
  - {block: sppf, channels: 1024}

  # Meaning flows down to the fine levels.
  - {block: conv, channels: 512, name: lateral32}
  - {block: upsample}
  - {block: concat, from: [previous, features16]}
  - {block: c3, channels: 512, repeats: 3, residual: false}
  - {block: conv, channels: 256, name: lateral16}
  - {block: upsample}
  - {block: concat, from: [previous, features8]}
  - {block: c3, channels: 256, repeats: 3, residual: false, name: level8}

  # Position flows back up to the coarse ones.
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: concat, from: [previous, lateral16]}
  - {block: c3, channels: 512, repeats: 3, residual: false, name: level16}
  - {block: conv, channels: 512, kernel: 3, stride: 2}
  - {block: concat, from: [previous, lateral32]}
  - {block: c3, channels: 1024, repeats: 3, residual: false, name: level32}

head:
  kind: anchor
  from: [level8, level16, level32]
  anchors: # width, height, ... in pixels: the clusters of COCO's boxes from the YOLOv3 paper
    - [10, 13, 16, 30, 33, 23]
    - [30, 61, 62, 45, 59, 119]
    - [116, 90, 156, 198, 373, 326]
