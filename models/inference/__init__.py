"""From images to detections: the predictor and non-maximum suppression."""
