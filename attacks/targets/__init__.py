"""Each target: it gives the attackers their view of a run, and hands their guesses to the scorer."""
