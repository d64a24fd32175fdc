"""From the index to batches: sampler, plan, render, image cache and loader."""
