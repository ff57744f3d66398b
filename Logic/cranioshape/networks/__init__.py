"""Backbones, the U-Net and the loader of their weights."""
