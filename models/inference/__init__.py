"""From images to detections: the predictor, non-maximum suppression, and the passes of a validation."""
