# yolov5n6 to yolov5x6: YOLOv5 with a fourth level at stride 64, for large images.
format: 1
base: yolov5.yaml

layers:
  # Features are named after their stride.
  - {block: conv, channels: 64, kernel: 6, stride: 2}
  - {block: conv, channels: 128, kernel: 3, stride: 2}
  - {block: c3, channels: 128, repeats: 3}
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: c3, channels: 256, repeats: 6, name: features8}
  - {block: conv, channels: 512, kernel: 3, stride: 2}
  - {block: c3, channels: 512, repeats: 9, name: features16}
  - {block: conv, channels: 768, kernel: 3, stride: 2}
  - {block: c3, channels: 768, repeats: 3, name: features32}
  - {block: conv, channels: 1024, kernel: 3, stride: 2}
  - {block: c3, channels: 1024, repeats: 3}
  - {block: sppf, channels: 1024}

  # Meaning flows down to the fine levels.
  - {block: conv, channels: 768, name: lateral64}
  - {block: upsample}
  - {block: concat, from: [previous, features32]}
  - {block: c3, channels: 768, repeats: 3, residual: false}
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
  - {block: c3, channels: 768, repeats: 3, residual: false, name: level32}
  - {block: conv, channels: 768, kernel: 3, stride: 2}
  - {block: concat, from: [previous, lateral64]}
  - {block: c3, channels: 1024, repeats: 3, residual: false, name: level64}

head:
  kind: anchor
  from: [level8, level16, level32, level64]
  anchors: # width, height, ... in pixels, for COCO at 1280 px
    - [19, 27, 44, 40, 38, 94]
    - [96, 68, 86, 152, 180, 137]
    - [140, 301, 303, 264, 238, 542]
    - [436, 615, 739, 380, 925, 792]
