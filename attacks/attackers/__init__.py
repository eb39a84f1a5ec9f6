"""The attackers. They get a view and auxiliary records, and never the victims."""
