"""The copy between layouts and types."""
