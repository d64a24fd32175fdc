# The YOLOv10 architecture: YOLOv8 with cheaper blocks where it is wide, attention, and an end-to-end head.
format: 1

scales:
  n: {depth: 0.33, width: 0.25, large_kernel: true}
  s: {depth: 0.33, width: 0.5, large_kernel: true}
  m: {depth: 0.67, width: 0.75, max_channels: 768}
  b: {depth: 0.67, width: 1, max_channels: 512}
  l: {depth: 1, width: 1, max_channels: 512}
  x: {depth: 1, width: 1.25, max_channels: 512}

layers:
  # Features are named after their stride.
  - {block: conv, channels: 64, kernel: 3, stride: 2}
  - {block: conv, channels: 128, kernel: 3, stride: 2}
  - {block: c2f, channels: 128, repeats: 3, residual: true}
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: c2f, channels: 256, repeats: 6, residual: true, name: features8}
  - {block: sc_down, channels: 512}
  - {block: c2f, channels: 512, repeats: 6, residual: true, name: features16, sizes: {x: {block: c2f_cib}}}
  - {block: sc_down, channels: 1024}
  - {block: c2f, channels: 1024, repeats: 3, residual: true, sizes: {smblx: {block: c2f_cib, large_kernel: false}}}
  - {block: sppf, channels: 1024}
  - {block: psa, channels: 1024, name: features32}

  # Meaning flows down to the fine levels.
  - {block: upsample}
  - {block: concat, from: [previous, features16]}
  - {block: c2f, channels: 512, repeats: 3, name: lateral16, sizes: {blx: {block: c2f_cib, residual: true}}}
  - {block: upsample}
  - {block: concat, from: [previous, features8]}
  - {block: c2f, channels: 256, repeats: 3, name: level8}

  # Position flows back up to the coarse ones.
  - {block: conv, channels: 256, kernel: 3, stride: 2}
  - {block: concat, from: [previous, lateral16]}
  - {block: c2f, channels: 512, repeats: 3, name: level16, sizes: {mblx: {block: c2f_cib, residual: true}}}
  - {block: sc_down, channels: 512}
  - {block: concat, from: [previous, features32]}
  - {block: c2f_cib, channels: 1024, repeats: 3, residual: true, large_kernel: false, name: level32}

head:
  kind: end_to_end
  from: [level8, level16, level32]
