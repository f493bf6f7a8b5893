"""Settings models, their defaults and their validation."""
