"""How state outlives its optimizer: in Keras files, in checkpoints, and by `carry_over`."""
