"""The ways in: JAX through PJRT and StableHLO, PyTorch, TensorFlow, and scripts for Keras 2."""
