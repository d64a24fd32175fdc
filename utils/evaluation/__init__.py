"""COCO's metrics, as pycocotools computes them, and an account of the mistakes."""
