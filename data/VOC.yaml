# Pascal VOC 2007 and 2012, by Everingham, Van Gool, Williams, Winn and Zisserman.
# Both years' trainval sets are train (16,551 images), and the test set of 2007 is val (4,952).
path: VOC
train:
  - VOCdevkit/VOC2007/ImageSets/Main/trainval.txt
  - VOCdevkit/VOC2012/ImageSets/Main/trainval.txt
val: VOCdevkit/VOC2007/ImageSets/Main/test.txt

# A copy that YOLOv5 fetched and converted.
other_layouts:
  - train: [images/train2007, images/val2007, images/train2012, images/val2012]
    val: images/test2007

download:
  - url: https://github.com/ultralytics/assets/releases/download/v0.0.0/VOCtest_06-Nov-2007.zip
    megabytes: 440
    provides: VOCdevkit/VOC2007/ImageSets/Main/test.txt
    split: val
  - url: https://github.com/ultralytics/assets/releases/download/v0.0.0/VOCtrainval_06-Nov-2007.zip
    megabytes: 450
    provides: VOCdevkit/VOC2007/ImageSets/Main/trainval.txt
    split: train
  - url: https://github.com/ultralytics/assets/releases/download/v0.0.0/VOCtrainval_11-May-2012.zip
    megabytes: 1950
    provides: VOCdevkit/VOC2012/ImageSets/Main/trainval.txt
    split: train
without_gpu: coco128.yaml

names: [
  aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse, motorbike, person,
  pottedplant, sheep, sofa, train, tvmonitor,
]
