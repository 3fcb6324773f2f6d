"""What a subject is given, and what a check gives back."""
