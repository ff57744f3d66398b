"""Recipes for the pretrained weights, and reproductions of both papers."""
