"""From fitted heads to a statistical shape model."""
