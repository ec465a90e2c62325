"""Running an attack: counting its passes, and taking its candidates to the judge."""
