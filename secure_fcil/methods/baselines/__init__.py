"""The methods that the papers compare against. docs/baselines.md has their keys and departures."""
