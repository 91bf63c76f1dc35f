"""The softmax loss and its gradient."""
