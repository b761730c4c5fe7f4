"""Many problems, and their scoreboard."""
