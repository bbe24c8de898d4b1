"""What this package needs of TensorFlow and Keras beyond their public names."""
