"""Tools and environments, with the meanings that TRL gives them. Each trainer keeps an episode's tokens itself."""
