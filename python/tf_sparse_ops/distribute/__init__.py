"""Training on several workers, and checkpoints that load into any number of them."""

from tf_sparse_ops.distribute._checkpoints import load_checkpoint, save_checkpoint
from tf_sparse_ops.distribute._strategy import MultiWorkerStrategy

__all__ = ["MultiWorkerStrategy", "load_checkpoint", "save_checkpoint"]
