"""TRL's trainers as subjects."""
