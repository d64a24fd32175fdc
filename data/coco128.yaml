# The first 128 training images of COCO 2017, by the COCO Consortium (CC BY 4.0), as Ultralytics packs them.
# They serve as both train and val, so this set shows that training works, and not how well.
path: coco128
train: images/train2017
val: images/train2017

download:
  - url: https://github.com/ultralytics/assets/releases/download/v0.0.0/coco128.zip
    megabytes: 7
    provides: labels/train2017

names: [
  person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
  parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
  handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard,
  surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange,
  broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop,
  mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors,
  teddy bear, hair drier, toothbrush,
]
