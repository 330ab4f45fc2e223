"""`tiltyard check`: tests a game against the game contract."""
