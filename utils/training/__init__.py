"""The parts of a training run. Each stands alone, and train.py puts them together."""
