"""What methods learn with: activations, gradients, the damage budget and one training loop."""
