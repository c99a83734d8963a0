"""Running a grouped program: buffers, tiles and launches."""
