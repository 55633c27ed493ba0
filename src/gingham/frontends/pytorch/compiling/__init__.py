"""From recorded operations to a program. Nothing here knows when or why they run."""
