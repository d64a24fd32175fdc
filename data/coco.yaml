# COCO 2017, by the COCO Consortium: https://cocodataset.org. The annotations are CC BY 4.0, and each photo has its own
# licence. 118,287 training images and 5,000 for validation.
path: coco
train: annotations/instances_train2017.json
val: annotations/instances_val2017.json

# A copy that YOLOv5 fetched has label files, and COCO's own annotations for val at most.
other_layouts:
  - {train: train2017.txt, val: annotations/instances_val2017.json}
  - {train: train2017.txt, val: val2017.txt}

download:
  - url: http://images.cocodataset.org/annotations/annotations_trainval2017.zip
    megabytes: 253
    provides: annotations/instances_train2017.json
  - url: http://images.cocodataset.org/zips/val2017.zip
    megabytes: 816
    provides: [val2017, images/val2017]
    split: val
  - url: http://images.cocodataset.org/zips/train2017.zip
    megabytes: 19340
    provides: [train2017, images/train2017]
    split: train
without_gpu: coco128.yaml

names: [
  person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
  parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
  handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard,
  surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange,
  broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop,
  mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors,
  teddy bear, hair drier, toothbrush,
]
