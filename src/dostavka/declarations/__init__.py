"""What a service has declared, in the form in which the engine reads it."""
