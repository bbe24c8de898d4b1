"""Fine-tuning a whole model: choosing its slices, explaining their cost, and shipping them."""
