# A tiny model with the end-to-end head, and the blocks that came with it.
format: 1
layers:
  - {block: conv, channels: 8, kernel: 3, stride: 4}
  - {block: sc_down, channels: 16, name: fine}
  - {block: sc_down, channels: 16}
  - {block: c2f_cib, channels: 16, large_kernel: true}
  - {block: a2c2f, channels: 16, areas: 4, expansion: 2, layer_scale: true, name: coarse}
head: {kind: end_to_end, from: [fine, coarse], bins: 1}
