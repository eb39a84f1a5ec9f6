"""A federation across organisations: each site's folder, keys, commands and long-running process."""
