"""Running a subject in other processes."""
