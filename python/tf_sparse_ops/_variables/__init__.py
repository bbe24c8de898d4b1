"""`SliceVariable`, plain, mirrored and sharded, and what makes TensorFlow accept it."""
