"""COCO's metrics, as pycocotools computes them, and an account of detect.py's mistakes."""
