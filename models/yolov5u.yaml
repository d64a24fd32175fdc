# yolov5nu to yolov5xu: YOLOv5 with the anchor-free head.
format: 1
base: yolov5.yaml

head:
  kind: anchor_free
  from: [level8, level16, level32]
