"""The scaled sum."""
