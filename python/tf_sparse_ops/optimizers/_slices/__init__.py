"""What a `SliceOptimizer` trains, for Keras 3 and for tf_keras alike."""
