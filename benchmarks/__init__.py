"""Accuracy and speed of the pretrained weights, the command and the modules."""
