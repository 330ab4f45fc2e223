"""Ray: the actors, their placement, and the coordinator. Nothing else imports Ray."""
