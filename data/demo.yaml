# Shapes on textured backgrounds. The images are generated into the cache on first use, so no network is needed.
train: images/train
val: images/val
names: [circle, square, triangle]
