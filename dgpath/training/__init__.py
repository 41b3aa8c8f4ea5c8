"""The model, the device, the training loop and checkpoints."""
