"""What every other package builds on: errors, files, memory, progress and torch's own state."""
