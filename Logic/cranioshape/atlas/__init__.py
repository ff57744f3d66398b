"""Each anatomy's atlas, named regions and thresholds, and registration to the atlas."""
